"""A smooth term's working columns: constrained as in mgcv, and with diagonal penalties."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxsmooth.core.bases.base import (
    Basis,
    center_columns,
    compute_fixed_effects,
    diagonalize_penalty,
    split_space,
)
from jaxsmooth.core.bases.tensor_product import build_tensor_block, build_tensor_coefficients
from jaxsmooth.core.model.spec import SmoothInput
from jaxsmooth.fitting.columns.whitening import compute_r_factor
from jaxsmooth.fitting.compiled_functions import compute_column_means
from jaxsmooth.formula.parser import SmoothTerm

# In log λ: B-splines overlap, and some have few rows in their support, so they carry less
# information than their norms imply.
OVERLAP_MARGIN = 3.0


class SmoothColumns(NamedTuple):
    """The working columns of one curve or surface. The penalized ones come first."""

    basis: np.ndarray  # the free coefficients of each column
    diagonals: np.ndarray  # (penalties, columns)
    mean_square: float  # of a typical column
    to_coef: np.ndarray
    # (1 + unpenalized, columns): each column's constant and fixed-effect part under ML.
    fixed_effects: np.ndarray
    log_volume: float
    penalty_suffixes: tuple[str, ...]  # each λ is named by the label and its suffix

    @property
    def log_lam_range(self) -> np.ndarray:
        """The range of log λ over which the fit changes: (penalties, 2)."""
        ratios = [self.mean_square / row[row > 0] for row in self.diagonals]
        limits = [[np.log(r.min()) - OVERLAP_MARGIN, np.log(r.sum())] for r in ratios]
        return np.reshape(limits, (-1, 2))


class SmoothPart(NamedTuple):
    """The columns of a smooth term, or of one level of its `by` factor."""

    label: str
    term: int
    level: int | None
    columns: SmoothColumns


def build_smooth_columns(
    term: SmoothTerm, margins: tuple[Basis, ...], data: SmoothInput
) -> SmoothColumns:
    """The term's columns. They sum to zero over the data, unless a numeric `by` multiplies them.

    Those of `ti()` are instead products of margins that each sum to zero.
    """
    constraint = None
    if not term.is_interaction:
        means = _compute_means(margins, data.x)
        constraint = means if data.by is None else None
    if not (term.is_tensor or term.is_interaction):
        null = margins[0].null_space
        scales = margins[0].compute_column_scales(means)
        vectors, diagonals = margins[0].diagonalize_penalties(scales)
        coefficient_map = margins[0].coefficient_map
        functionals, null_logdet = margins[0].compute_fixed_effects(constraint)
    else:
        coefficient_map, null, vectors, diagonals = _diagonalize_tensor_penalties(
            margins, data.x, term.is_interaction
        )
        scales = np.ones(len(null))
        functionals, null_logdet = compute_fixed_effects(coefficient_map, null, constraint)
    penalized = diagonals.any(axis=0)
    vectors, diagonals = vectors[:, penalized], diagonals[:, penalized]

    # The powers of a clustered x are nearly collinear, so they are orthogonalized.
    r_factor = compute_r_factor(null * scales[:, None])
    r_factor = r_factor / r_factor[:1, :1]
    null = null @ np.linalg.inv(r_factor)
    by_scale = 1.0 if data.by is None else float(np.sqrt(np.mean(data.by**2))) or 1.0
    if constraint is None:
        columns = np.hstack([vectors, null / by_scale])
        fixed_effects = np.linalg.solve(functionals @ null / by_scale, functionals @ columns)
        fixed_effects = np.vstack([np.zeros(columns.shape[1]), fixed_effects])
    else:
        columns = center_columns(np.hstack([vectors, null[:, 1:]]), null[:, :1], constraint)
        unpenalized = np.hstack([null[:, :1], columns[:, vectors.shape[1] :]])
        fixed_effects = np.linalg.solve(functionals @ unpenalized, functionals @ columns)
    to_coef = coefficient_map @ columns
    if constraint is not None and not margins[0].reports_intercept:
        reported_constraint = np.linalg.solve(coefficient_map.T, constraint)
        to_coef = split_space(reported_constraint[:, None])[1].T @ to_coef

    diagonals = np.pad(diagonals, [(0, 0), (0, columns.shape[1] - vectors.shape[1])])
    log_volume = float(2 * np.log(by_scale * np.diag(r_factor)).sum() - null_logdet)
    mean_square = by_scale**2 / len(null)
    names = term.variables if term.is_tensor else range(1, len(diagonals) + 1)
    suffixes = ("",) if len(diagonals) == 1 else tuple(f".{name}" for name in names)
    return SmoothColumns(
        columns, diagonals, mean_square, to_coef, fixed_effects, log_volume, suffixes
    )


def apply_penalty_options(term: SmoothTerm, basis: Basis, smooth: SmoothColumns) -> SmoothColumns:
    """`smooth` under `fx=True` or `select=True`. `basis` is the term's first margin."""
    if term.is_unpenalized:
        return _remove_penalties(smooth)
    if term.penalizes_null_space and not smooth.diagonals.any(axis=0).all():
        return _penalize_null_space(smooth, basis.has_stable_coefficients)
    return smooth


def _remove_penalties(smooth: SmoothColumns) -> SmoothColumns:
    """The same functions as fixed effects, each with a mean square of about 1."""
    scales = np.where(smooth.diagonals.any(axis=0), smooth.mean_square**-0.5, 1)
    count, to_coef = len(scales), smooth.to_coef * scales
    return smooth._replace(
        basis=smooth.basis * scales,
        diagonals=np.zeros((0, count)),
        to_coef=to_coef,
        fixed_effects=np.eye(count + 1, count, -1),
        log_volume=-2 * float(np.linalg.slogdet(to_coef[-count:])[1]),
        penalty_suffixes=(),
    )


def _penalize_null_space(smooth: SmoothColumns, uses_reported_norm: bool) -> SmoothColumns:
    """Add the penalty of Marra and Wood (2011): the squared norm of the fixed-effect part.

    As in mgcv it is the norm of the reported coefficients, if `uses_reported_norm`. Otherwise it
    is that of the working ones, which does not depend on the units of x.
    """
    count, nullity = smooth.basis.shape[1], len(smooth.fixed_effects) - 1
    rank, scale = count - nullity, np.sqrt(smooth.mean_square)
    norms, rotation = np.ones(nullity), np.eye(nullity)
    if uses_reported_norm:
        _, norms, rotation = np.linalg.svd(smooth.to_coef[:, rank:], full_matrices=False)
    transform = np.eye(count)
    transform[rank:] = np.hstack([-smooth.fixed_effects[1:, :rank], scale * rotation.T])
    return smooth._replace(
        basis=smooth.basis @ transform,
        diagonals=np.vstack([smooth.diagonals, np.pad((scale * norms) ** 2, (rank, 0))]),
        to_coef=smooth.to_coef @ transform,
        fixed_effects=smooth.fixed_effects[:1] @ transform,
        log_volume=0.0,
        penalty_suffixes=(*smooth.penalty_suffixes, ".null"),
    )


def _compute_means(margins: tuple[Basis, ...], x: tuple[np.ndarray, ...]) -> np.ndarray:
    """The mean of each free function over the rows."""
    local_means = compute_column_means(build_tensor_block(margins, x), len(x[0]))
    return local_means @ build_tensor_coefficients(margins)


def _diagonalize_tensor_penalties(
    margins: tuple[Basis, ...], x: tuple[np.ndarray, ...], is_centered: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The coefficient map, the null space, the common eigenvectors and each margin's eigenvalues.

    As in mgcv, a margin's coefficients are function values, and its penalty has norm 1.
    """
    coefficient_maps, null_spaces, bases, spectra = [], [], [], []
    for margin, values in zip(margins, x, strict=True):
        coefficient_map, inverse, null = _parameterize_margin(margin, values, is_centered)
        (root,) = margin.penalty_roots
        vectors, spectrum = diagonalize_penalty(root @ inverse, coefficient_map @ null)
        coefficient_maps.append(coefficient_map)
        null_spaces.append(null)
        bases.append(inverse @ vectors)
        spectra.append(spectrum / spectrum.max() if len(margins) > 1 else spectrum)
    diagonals = np.reshape(np.meshgrid(*spectra, indexing="ij"), (len(margins), -1))
    coefficient_map, null, vectors = (
        reduce(np.kron, factors) for factors in (coefficient_maps, null_spaces, bases)
    )
    return coefficient_map, null, vectors, diagonals


def _parameterize_margin(
    margin: Basis, x: np.ndarray, is_centered: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The maps from the free to the reported coefficients and back, and the null space."""
    coefficient_map = margin.build_margin_coefficient_map(x, margin.size - is_centered)
    null = margin.null_space
    if not is_centered:
        return coefficient_map, np.linalg.inv(coefficient_map), null
    means = _compute_means((margin,), (x,))
    if len(coefficient_map) == margin.size:  # values at the knots absorb the constraint
        reported_constraint = np.linalg.solve(coefficient_map.T, means)
        coefficient_map = split_space(reported_constraint[:, None])[1].T @ coefficient_map
    inverse = np.linalg.inv(np.vstack([coefficient_map, means]))[:, :-1]
    return coefficient_map, inverse, center_columns(null[:, 1:], null[:, :1], means)
