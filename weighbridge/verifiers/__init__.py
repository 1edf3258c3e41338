"""The checks, and the reports that they add up to."""
