"""Writing a checkpoint so that it appears whole, or not at all."""
