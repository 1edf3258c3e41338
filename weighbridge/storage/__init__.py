"""Bytes on disk and on the Hub: safetensors, `.pt` files, JSON, and atomic output."""
