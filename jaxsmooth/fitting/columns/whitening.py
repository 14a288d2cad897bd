"""Small NumPy factorizations that make columns well conditioned and detect collinearity."""

from collections.abc import Sequence

import numpy as np

from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame

ALIAS_TOLERANCE = 1e-7  # on the relative norm of a column's residual on the earlier columns
MIN_EIGENVALUE = 1e-6  # of the correlation matrix; below it QR replaces Cholesky


def build_block_diagonal(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """`scipy.linalg.block_diag`, without its import and dispatch time on the path of each fit."""
    ends = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0)
    matrix = np.zeros(ends[-1])
    for block, (top, left), (bottom, right) in zip(blocks, ends, ends[1:], strict=False):
        matrix[top:bottom, left:right] = block
    return matrix


def compute_r_factor(columns: np.ndarray) -> np.ndarray:
    """The upper-triangular R with R'R = columns'columns / n, and no negative diagonal entry."""
    n, c = columns.shape
    # For one column BLAS would start threads that busy-wait and compete with XLA's.
    moments = (np.einsum("ni,nj", columns, columns) if c == 1 else columns.T @ columns) / n
    rms = np.sqrt(np.diag(moments))
    if rms.all() and (np.linalg.eigvalsh(moments / rms / rms[:, None]) > MIN_EIGENVALUE).all():
        return np.linalg.cholesky(moments).T
    upper = np.zeros((c, c))
    upper[:n] = np.linalg.qr(columns, mode="r") / np.sqrt(n)
    return upper * np.where(np.diag(upper) < 0, -1, 1)[:, None]


def update_r_factor(r_factor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The R of a QR factorization, after `rows` are appended to the factored matrix."""
    return np.asarray(np.linalg.qr(np.vstack([r_factor, rows]), mode="r"))


def find_dependent_columns(upper: np.ndarray, tolerance: float = ALIAS_TOLERANCE) -> np.ndarray:
    """A mask of the columns of an R factor that earlier ones span. Only the first is reliable."""
    return np.diag(upper) <= tolerance * np.linalg.norm(upper, axis=0)


def find_aliased_columns(columns: np.ndarray) -> np.ndarray:
    """A mask of the columns that earlier ones span. Each must have a mean square of about 1."""
    upper, aliased = compute_r_factor(columns), np.zeros(columns.shape[1], bool)
    while True:
        residual_norms = np.diag(compute_r_factor(upper[:, ~aliased])) * np.sqrt(len(upper))
        dependent = np.flatnonzero(~aliased)[residual_norms < ALIAS_TOLERANCE]
        if not len(dependent):
            return aliased
        aliased[dependent[0]] = True


def whiten_parametric(encoder: Encoder, frame: ModelFrame) -> tuple[np.ndarray, np.ndarray]:
    """The center, and the W for which (X − center)·W has orthogonal columns of mean square 1."""
    columns = frame.fixed
    center = columns.mean(axis=0) * encoder.has_intercept
    center[:1] = 0
    upper = compute_r_factor((columns.T - center[:, None]).T)
    # Columns far from 0 differ only in their last digits, unless an intercept has centered them.
    aliased = find_dependent_columns(upper, ALIAS_TOLERANCE if encoder.has_intercept else 1e-12)
    if aliased.any():
        first = int(aliased.argmax())
        cause = "is a linear combination of the columns before it"
        if np.ptp(columns[:, first]) == 0:
            cause = "is constant"
        elif first >= frame.n:
            cause = f"is one more than {frame.n} rows can determine"
        raise ValueError(
            f"The column {encoder.fixed_names[first]!r} {cause}, so its coefficient cannot be "
            "estimated. Remove it from the formula, or use jaxsmooth.ridge."
        )
    return center, np.linalg.inv(upper)
