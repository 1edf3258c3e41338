"""Rules that several runtimes share, because they share code."""
