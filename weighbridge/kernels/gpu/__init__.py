"""`--device cuda`: bands of weights on their way through a GPU. Nothing here imports torch."""
