"""Kernel-level lead, from the PyTorch profiler's traces."""
