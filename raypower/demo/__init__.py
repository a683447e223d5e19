"""The demo: a local Ray cluster, and a small training job on it."""
