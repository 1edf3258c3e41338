"""RotorQuant packages."""
