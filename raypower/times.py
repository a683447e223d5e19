"""Reads times as people type them, and writes them with their zones."""
