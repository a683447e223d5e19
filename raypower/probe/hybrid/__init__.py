"""Times jobs that are parallel by more than data. Their ranks report `Work` in place of marks."""
