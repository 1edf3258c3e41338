"""FP-Quant checkpoints."""
