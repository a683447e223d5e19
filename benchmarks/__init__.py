"""Benchmarks. Each module's `main` prints the tables that docs/benchmarks.md quotes."""
