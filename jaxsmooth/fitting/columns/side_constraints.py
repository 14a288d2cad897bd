"""Identifiability constraints on a surface that shares a variable with other smooths.

As in mgcv (Wood 2017, §5.6.3), a pivoted QR factorization finds the surface's columns that
depend on the smooths of lower dimension or earlier position, and their coefficients are set to 0.
"""

from collections.abc import Sequence

import numpy as np

from jaxsmooth.core.bases.tensor_product import build_tensor_block, build_tensor_coefficients
from jaxsmooth.core.design.blocks import multiply_block
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.columns.basis_selection import Margins
from jaxsmooth.fitting.columns.smooths import SmoothColumns, SmoothPart
from jaxsmooth.fitting.columns.whitening import build_block_diagonal, update_r_factor
from jaxsmooth.formula.parser import SmoothTerm

DEPENDENCE_TOLERANCE = np.finfo(float).eps ** 0.5  # mgcv's
RANK_TOLERANCE = 1e-10
TIE_TOLERANCE = 1e-7
CHUNK_ROWS = 8192


def apply_side_constraints(
    terms: Sequence[SmoothTerm],
    margins: Margins,
    parts: list[SmoothPart],
    frame: ModelFrame,
) -> list[SmoothPart]:
    """`parts`, with each surface but `ti()` constrained against the smooths that it overlaps."""
    parts = list(parts)
    column_count = frame.fixed.shape[1] + sum(part.columns.basis.shape[1] for part in parts)
    order = sorted(range(len(parts)), key=lambda index: len(terms[parts[index].term].variables))
    for position, index in enumerate(order):
        part, term = parts[index], terms[parts[index].term]
        overlapping = [
            other
            for other in (parts[earlier] for earlier in order[:position])
            if (terms[other.term].by, other.level) == (term.by, part.level)
            and set(terms[other.term].variables) & set(term.variables)
        ]
        if len(term.variables) == 1 or term.is_interaction or not overlapping:
            continue
        # Only unpenalized functions are removed with fewer rows than columns, and where removing
        # penalized ones would leave penalties that no basis makes diagonal.
        for unpenalized_only in (False, True)[frame.n < column_count :]:
            dependent = _find_dependent_columns(
                [*overlapping, part], margins, frame, unpenalized_only
            )
            if (smooth := _delete_coefficients(part.columns, dependent)) is not None:
                parts[index] = part._replace(columns=smooth)
                break
    return parts


def _find_dependent_columns(
    parts: list[SmoothPart],
    margins: Margins,
    frame: ModelFrame,
    unpenalized_only: bool,
) -> np.ndarray:
    """Indices of the last part's reported columns that a constant and the other columns span."""
    from scipy import linalg

    to_working = [
        np.linalg.inv(part.columns.to_coef)
        if margins[part.term][0].has_stable_coefficients
        else np.eye(part.columns.basis.shape[1])
        for part in parts
    ]
    bases = [
        build_tensor_coefficients(margins[part.term]) @ part.columns.basis @ matrix
        for part, matrix in zip(parts, to_working, strict=True)
    ]
    data = frame.smooths[parts[-1].term]
    multiplier = np.ones(frame.n) if data.by is None else data.by / (np.abs(data.by).max() or 1)
    if data.by_codes is not None:
        multiplier = data.by_codes == parts[-1].level

    r_factor: np.ndarray = np.zeros((0, 1 + sum(basis.shape[1] for basis in bases)))
    for start in range(0, frame.n, CHUNK_ROWS):
        rows, columns = slice(start, start + CHUNK_ROWS), []
        for part, basis in zip(parts, bases, strict=True):
            x = tuple(values[rows] for values in frame.smooths[part.term].x)
            block = build_tensor_block(margins[part.term], x)
            columns.append(multiply_block(block, basis) * multiplier[rows, None])
        chunk = np.column_stack([np.ones(len(columns[0])), *columns])
        r_factor = update_r_factor(r_factor, chunk)
    if unpenalized_only:  # an extra row for each penalized column makes it independent
        roots = [
            np.sqrt(frame.n) * matrix[part.columns.diagonals.any(axis=0)]
            for part, matrix in zip(parts, to_working, strict=True)
        ]
        r_factor = np.vstack([r_factor, build_block_diagonal([np.zeros((0, 1)), *roots])])

    others, candidates = np.hsplit(r_factor, [-bases[-1].shape[1]])
    complement = linalg.null_space(others.T, RANK_TOLERANCE)
    # Ties, as on a regular grid, go to the earlier column, so that the row order cannot matter.
    candidates = candidates * (1 - TIE_TOLERANCE * np.arange(candidates.shape[1]))
    upper, pivots = linalg.qr(complement.T @ candidates, mode="r", pivoting=True)
    upper = np.pad(upper, [(0, len(pivots)), (0, 0)])[: len(pivots)]
    rank, tolerance = len(pivots), DEPENDENCE_TOLERANCE * np.sqrt(frame.n)
    while rank and np.abs(upper[rank - 1 :, rank - 1 :]).mean() < tolerance:
        rank -= 1
    return pivots[rank:]


def _delete_coefficients(smooth: SmoothColumns, indices: np.ndarray) -> SmoothColumns | None:
    """`smooth` with its reported coefficients at `indices` fixed at 0.

    Returns None if that removes a penalty, or leaves more than two that are no longer diagonal.
    """
    from scipy import linalg

    if not len(indices):
        return smooth
    penalized_count = int(smooth.diagonals.any(axis=0).sum())
    on_penalized, on_null = np.hsplit(smooth.to_coef[indices], [penalized_count])
    # Unpenalized columns satisfy as many constraints as they can, which changes no penalty.
    remaining = linalg.null_space(on_null.T, RANK_TOLERANCE).T @ on_penalized
    penalized, diagonals = np.eye(penalized_count), smooth.diagonals[:, :penalized_count]
    if len(remaining):
        subspace = linalg.null_space(remaining, RANK_TOLERANCE)
        if len(diagonals) > 2 or not subspace.size:
            return None
        penalized, diagonals = _diagonalize_penalty_pair(diagonals, subspace)
        if not diagonals.any(axis=1).all():
            return None
    null = linalg.null_space(on_null, RANK_TOLERANCE)
    transform = build_block_diagonal([penalized, null])
    transform[penalized_count:, : penalized.shape[1]] = (
        -np.linalg.pinv(on_null, RANK_TOLERANCE) @ on_penalized @ penalized
    )

    to_coef = np.delete(smooth.to_coef, indices, axis=0) @ transform
    null_coefs = to_coef[:, penalized.shape[1] :]
    return smooth._replace(
        basis=smooth.basis @ transform,
        diagonals=np.pad(diagonals, [(0, 0), (0, null.shape[1])]),
        to_coef=to_coef,
        fixed_effects=np.pad(np.linalg.pinv(null_coefs) @ to_coef, [(1, 0), (0, 0)]),
        log_volume=-float(np.linalg.slogdet(null_coefs.T @ null_coefs)[1]),
    )


def _diagonalize_penalty_pair(
    diagonals: np.ndarray, subspace: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A basis of `subspace`, with unit columns, in which both penalties are diagonal, and their
    diagonals. It is the generalized singular value decomposition of the penalties' roots."""
    orthonormal, upper = np.linalg.qr(np.vstack(np.sqrt(diagonals)[:, :, None] * subspace))
    rotation = np.linalg.svd(orthonormal[: len(subspace)])[2].T
    basis = subspace @ np.linalg.solve(upper, rotation)
    basis /= np.linalg.norm(basis, axis=0)
    restricted = diagonals @ basis**2
    fractions = restricted / restricted.sum(axis=0)
    for original, values, fraction in zip(diagonals, restricted, fractions, strict=True):
        nullity = len(values) - np.linalg.matrix_rank(subspace[original > 0], RANK_TOLERANCE)
        values[np.argsort(fraction)[:nullity]] = 0
    return basis, restricted
