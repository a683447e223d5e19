"""The cluster's one actor, which shares out the watts. Only `actor` and `gauges` need Ray."""
