"""Knots for a radial basis: the distinct points, or a weighted subsample of them."""

import numpy as np

MAX_DISTINCT_POINTS = 2000  # above it the knots are a subsample
MIN_SUBSAMPLE_SIZE = 200
KNOTS_PER_FUNCTION = 4
GRID_OFFSET = 0.5**0.5  # irrational, so that no point of a lattice lies on a cell's boundary


def find_distinct_rows(points: np.ndarray) -> np.ndarray:
    """The distinct rows in lexicographic order. `np.unique(axis=0)` is several times slower."""
    ordered = points[np.lexsort(points.T[::-1])]
    return ordered[np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])]


def select_knots(distinct: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Knots for `k` functions, and the relative number of `distinct` points that each represents.

    Above `MAX_DISTINCT_POINTS`, each occupied cell of a grid contributes the point nearest to its
    centroid. The grid is regular in the mean of each variable's scaled value and rank, so it covers
    sparse tails and dense clusters. It depends on neither the units nor the order of the rows.
    """
    count = max(MIN_SUBSAMPLE_SIZE, min(KNOTS_PER_FUNCTION * k, MAX_DISTINCT_POINTS), k + k // 4)
    if len(distinct) <= max(MAX_DISTINCT_POINTS, count):
        return distinct, np.ones(len(distinct))
    coordinates = np.stack([_compute_grid_coordinate(values) for values in distinct.T])
    cells = _assign_cells(coordinates, count)
    sizes = np.bincount(cells)
    # The offset breaks ties between symmetric points, which rounding would otherwise decide.
    offsets = 1e-6 * GRID_OFFSET ** np.arange(len(coordinates))
    distances = sum(
        (values - (np.bincount(cells, values) / sizes)[cells] + offset) ** 2
        for values, offset in zip(coordinates, offsets, strict=True)
    )
    minima = np.full(len(sizes), np.inf)
    np.minimum.at(minima, cells, distances)
    nearest = np.flatnonzero(distances == minima[cells])
    first = np.unique(cells[nearest], return_index=True)[1]
    return distinct[nearest[first]], sizes / sizes.mean()


def _compute_grid_coordinate(values: np.ndarray) -> np.ndarray:
    """The mean of the values and of their ranks, each scaled to [0, 1]."""
    levels, ranks = np.unique(values, return_inverse=True)
    return ((values - levels[0]) / (levels[-1] - levels[0]) + ranks / (len(levels) - 1)) / 2


def _assign_cells(coordinates: np.ndarray, count: int) -> np.ndarray:
    """Consecutive cell indices on a grid that is refined until `count` cells are occupied."""
    resolution = count ** (1 / len(coordinates)) - 1
    while True:
        indices = (coordinates * resolution + GRID_OFFSET).astype(np.int64)
        keys = np.ravel_multi_index(tuple(indices), indices.max(axis=1) + 1)
        occupied, cells = np.unique(keys, return_inverse=True)
        if len(occupied) >= count:
            return cells
        resolution *= 1.03 * (count / len(occupied)) ** (1 / len(coordinates))
