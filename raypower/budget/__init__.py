"""Limits on sums of caps: how they nest, how their watts are shared, and how they are kept."""
