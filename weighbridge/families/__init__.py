"""What the tensors of each model type are."""
