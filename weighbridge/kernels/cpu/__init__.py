"""Native CPU kernels, compiled by Numba on first use and cached."""
