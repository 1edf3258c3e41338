"""One adapter for each checkpoint format, what the adapters share, and their registry."""
