"""Running a checkpoint: packed Linears, the KV cache, and a model taken block by block."""
