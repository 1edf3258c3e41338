"""NVIDIA ModelOpt exports."""
