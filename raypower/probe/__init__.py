"""What times a worker's steps. It needs torch and NumPy, and neither Ray nor anything else."""
