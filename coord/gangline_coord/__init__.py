"""The Gangline coordinator."""
