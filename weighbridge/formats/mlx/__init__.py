"""Folders for mlx-lm, on Apple silicon."""
