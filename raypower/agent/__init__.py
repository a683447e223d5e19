"""The actor on each node. It passes steps up to the coordinator, and grants down to the keeper."""
