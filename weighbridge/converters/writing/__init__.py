"""From a plan to files that have been read back."""
