"""The dominant eigenpairs of a symmetric matrix, on the host."""

import numpy as np

BLOCK_SIZE = 8  # exceeds the multiplicity of any eigenvalue of a lattice's kernel matrix
MAX_DIRECT_SIZE = 128
RESIDUAL_TOLERANCE = 1e-7  # relative to each eigenvalue
ROUNDING_TOLERANCE = 1e-14  # relative to the largest eigenvalue
TIE_TOLERANCE = 1e-6


def generate_probes(size: int, count: int) -> np.ndarray:
    """A fixed (size, count) matrix of pseudo-random numbers, the same in every NumPy version."""
    return np.random.RandomState(0).uniform(-1, 1, (count, size)).T


def compute_dominant_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` eigenvalues of largest magnitude, and their eigenvectors as columns.

    If the truncation splits a repeated eigenvalue, as on a square lattice, its eigenvectors are
    the projections of fixed vectors, so that rounding cannot select the subspace.
    """
    if len(matrix) <= max(MAX_DIRECT_SIZE, 6 * count):
        values, vectors = _decompose_by_magnitude(matrix)
    else:
        values, vectors = _run_block_lanczos(matrix, count)
    is_tied = np.isclose(values, values[count - 1], TIE_TOLERANCE, 0)
    if is_tied[count:].any():
        tied = vectors[:, is_tied]
        vectors[:, is_tied] = tied @ np.linalg.qr(tied.T @ generate_probes(*tied.shape))[0]
    return values[:count], vectors[:, :count]


def _decompose_by_magnitude(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    order = np.argsort(-np.abs(values))
    return values[order], vectors[:, order]


def _run_block_lanczos(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ritz pairs of a fully reorthogonalized Krylov space, of which `count` have converged."""
    size, next_check = len(matrix), 2 * count + 7 * BLOCK_SIZE
    krylov, products = np.empty((2, size, size))  # one vector per row; unused pages cost nothing
    block = generate_probes(size, BLOCK_SIZE).T
    for start in range(0, size - BLOCK_SIZE + 1, BLOCK_SIZE):
        stop = start + BLOCK_SIZE
        for _ in range(2):
            block = np.linalg.qr((block - block @ krylov[:start].T @ krylov[:start]).T)[0].T
        krylov[start:stop] = block
        products[start:stop] = block = block @ matrix
        if stop < next_check:
            continue
        values, rotation = _decompose_by_magnitude(krylov[:stop] @ products[:stop].T)
        values, rotation = values[: count + BLOCK_SIZE], rotation[:, : count + BLOCK_SIZE]
        vectors = krylov[:stop].T @ rotation
        residuals = np.linalg.norm(products[:stop].T @ rotation - vectors * values, axis=0)
        limits = RESIDUAL_TOLERANCE * np.abs(values) + ROUNDING_TOLERANCE * abs(values[0])
        if (residuals <= limits)[:count].all():
            return values, vectors
        next_check = stop + stop // 4
    return _decompose_by_magnitude(matrix)
