"""The ways to start a job: `gangline run`, `gangline.run`, and the parts for other platforms."""
