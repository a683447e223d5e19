"""Queries and commands, from a Ray driver or through Ray's dashboard."""
