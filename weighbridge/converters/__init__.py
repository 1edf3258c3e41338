"""Planning a conversion, choosing new codes, and writing the result."""
