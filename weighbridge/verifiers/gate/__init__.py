"""Holding a report against a policy, and against the files as they are now."""
