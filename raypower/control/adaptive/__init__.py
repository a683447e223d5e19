"""The default policy. Begin with `policy`, which names the other parts."""
