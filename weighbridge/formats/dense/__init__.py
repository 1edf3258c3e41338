"""Unquantized weights, as plain transformers loads them."""
