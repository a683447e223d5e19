"""What crosses a process: ids, messages, grants, commands and the state. It decides nothing."""
