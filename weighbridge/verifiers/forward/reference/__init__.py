"""Fast float64 decoders for the forward check.

They give the numbers of `ir.reference` to the last bit, and share no decoding code with any kernel.
"""
