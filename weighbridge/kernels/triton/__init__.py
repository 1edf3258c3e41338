"""GPU kernels that compute straight from a `Packed` weight. `launch` is the way in."""
