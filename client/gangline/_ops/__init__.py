"""The calls of a group: the public `Group`, and how its arguments reach the engine."""
