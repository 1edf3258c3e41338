"""Asks transformers what each model type is made of, and writes `weighbridge/families/data`."""
