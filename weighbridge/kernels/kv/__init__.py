"""The TurboQuant codec for keys and values: keep a vector's norm, rotate it, quantize each coordinate."""
