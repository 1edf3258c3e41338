"""Lloyd-Max levels for one coordinate of a random unit vector, whose density is (1 - t^2)^((dim - 3) / 2)."""

import math
from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(96)


def midpoints(levels: Array) -> Array:
    return np.asarray((levels[:-1] + levels[1:]) / 2)


def distortion_bounds(bits: int) -> tuple[float, float]:
    """The paper's bounds on E|x - x'|^2 for unit vectors: that of any code, and that of this one."""
    return 4.0**-bits, math.sqrt(3) * math.pi / 2 * 4.0**-bits


@cache
def converged_levels(dim: int, bits: int) -> Array:
    """The optimum, by Newton's method: Lloyd's own iteration needs 100,000 rounds at 8 bits."""
    count = 2 ** (bits - 1)
    # With many levels, their density tends to the cube root of the data's.
    angles = np.linspace(0, min(math.pi / 2, 16 / math.sqrt(dim)), 4096)
    spread = np.cumsum(np.cos(angles) ** (dim / 3))
    levels = np.sin(np.interp((np.arange(count) + 0.5) / count, spread / spread[-1], angles))
    for _ in range(50):
        edges = np.concatenate([[0], midpoints(levels), [1]])
        mass, moment = _cells(dim, edges)
        centroids, inner = moment / mass, edges[1:-1]
        # How each centroid moves with the edge above it and the edge below it.
        density = _normalizer(dim) * (1 - inner**2) ** ((dim - 3) / 2)
        above = density * (inner - centroids[:-1]) / mass[:-1] / 2
        below = density * (centroids[1:] - inner) / mass[1:] / 2
        slopes = np.diag(np.append(above, 0) + np.append(0, below)) + np.diag(above, 1) + np.diag(below, -1)
        if np.abs(centroids - levels).max() < 1e-12:
            return np.concatenate([-centroids[::-1], centroids])
        levels = levels + np.linalg.solve(np.eye(count) - slopes, centroids - levels)
    raise ArithmeticError(f"the {bits}-bit levels for {dim} dimensions did not converge")


@cache
def fused_table(dim: int, bits: int) -> tuple[Array, Array]:
    """The levels and edges of fused-turboquant 0.1.0: 300 rounds on a grid, up to 4e-4 off the optimum."""
    reach = min(1.0, 6 / math.sqrt(dim))
    grid = np.linspace(-reach, reach, 50_000)
    weights = np.maximum(1 - grid**2, 0) ** ((dim - 3) / 2)
    weights /= weights.sum()
    mass, moment = (np.append(0, np.cumsum(values)) for values in (weights, weights * grid))

    def centroids(edges: Array) -> Array:
        cuts = np.concatenate([[0], np.searchsorted(grid, edges), [len(grid)]])
        return np.asarray(np.diff(moment[cuts]) / np.diff(mass[cuts]))

    edges = np.interp(np.arange(1, 2**bits) / 2**bits, mass[1:], grid)
    for _ in range(300):
        edges = midpoints(centroids(edges))
    return centroids(edges), edges


@cache
def turbokv_levels(dim: int, bits: int) -> Array:
    """The levels of turbokv 0.1.0. Above 128 dimensions the outer ones start, and stay, where no mass is."""
    levels = np.linspace(-0.99, 0.99, 2**bits)
    for _ in range(1000):
        mass, moment = _cells(dim, np.concatenate([[-1], midpoints(levels), [1]]))
        previous, levels = levels, np.divide(moment, mass, out=levels.copy(), where=mass > 1e-15)
        if np.abs(levels - previous).max() < 1e-10:
            break
    return levels


def _normalizer(dim: int) -> float:
    return math.exp(math.lgamma(dim / 2) - math.lgamma((dim - 1) / 2)) / math.sqrt(math.pi)


def _cells(dim: int, edges: Array) -> tuple[Array, Array]:
    """Each cell's mass and first moment. With t = sin(angle) the integrand is smooth, even at the ends."""
    ends = np.arcsin(edges)
    half_widths = np.diff(ends)[:, None] / 2
    angles = midpoints(ends)[:, None] + half_widths * _NODES
    masses = _normalizer(dim) * np.cos(angles) ** (dim - 2) * half_widths * _WEIGHTS
    return masses.sum(1), (masses * np.sin(angles)).sum(1)
