"""The two actors, the Ray-free objects inside them, and their client."""
