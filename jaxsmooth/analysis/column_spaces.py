"""Projections between sets of columns, from their cross-products."""

from collections.abc import Sequence

import numpy as np

from jaxsmooth.batch.sizes import iterate_blocks
from jaxsmooth.core.design.design_matrix import DesignMatrix

RANK_TOLERANCE = 1e-12  # on the eigenvalues of the columns' cosines


def compute_cross_products(designs: Sequence[DesignMatrix]) -> np.ndarray:
    """X'X for the columns of `designs` side by side, a block of rows at a time."""
    size, indices = sum(sum(design.sizes) for design in designs), np.arange(designs[0].n)
    products = np.zeros((size, size))
    for part in iterate_blocks(len(indices), size):
        rows = indices[part]
        parts = (design.map_rows(lambda v, rows=rows: v[rows], len(rows)) for design in designs)  # type: ignore[misc]
        columns = np.hstack([design.to_matrix() for design in parts])
        products += columns.T @ columns
    return products


def build_orthonormal_map(products: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """B, (size, rank), such that XB is an orthonormal basis of the columns at `indices`."""
    norms = np.sqrt(products.diagonal()[indices].clip(1e-300))[:, None]
    values, vectors = np.linalg.eigh(products[np.ix_(indices, indices)] / norms / norms.T)
    is_retained = values > RANK_TOLERANCE * values.max(initial=0)
    basis = np.zeros((len(products), is_retained.sum()))
    basis[indices] = vectors[:, is_retained] / np.sqrt(values[is_retained]) / norms
    return basis
