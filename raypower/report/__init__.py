"""Run records, what is made of them, and profiler traces."""
