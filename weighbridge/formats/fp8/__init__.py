"""Native FP8, as DeepSeek, Qwen, GLM, MiniMax and Mistral publish it."""
