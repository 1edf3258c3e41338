"""Checkpoints in the own format of Intel's auto-round."""
