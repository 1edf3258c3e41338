"""bitsandbytes checkpoints, as transformers saves them."""
