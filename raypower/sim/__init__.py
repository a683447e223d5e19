"""A model of GPUs under power caps. As pure as `control`: time is passed in."""
