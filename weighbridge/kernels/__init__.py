"""Fast array code. The modules here check sizes, then call the native kernels, which trust them.

Numba takes half a second to import, so `cpu` is imported only by the functions that need it.
"""
