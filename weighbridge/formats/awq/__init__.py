"""AWQ checkpoints in the GEMM layout."""
