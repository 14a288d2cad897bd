"""The model of one smooth, with a spec that is computed in JAX and differentiable in the knots."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.model.builder import build_model
from jaxsmooth.core.model.penalties import MatrixPenalty
from jaxsmooth.core.model.spec import (
    BandSpec,
    ColumnSpec,
    ModelColumns,
    ModelSpec,
    SmoothInput,
    SmoothSpec,
)
from jaxsmooth.core.model.working_model import Reparameterization, WorkingModel
from jaxsmooth.core.numerics.linalg import crossprod, invert, invert_general, invert_small
from jaxsmooth.core.numerics.validation import as_float


def build_smooth_model(
    x: Array, knots: Array, counts: Array | None, basis_class: type[Basis], degree: int | None
) -> WorkingModel:
    """The one-term case of `build_model`. `counts` weights the rows in the centering constraint."""
    x, knots = as_float(x), as_float(knots)
    if x.ndim != 1 or len(x) == 0:
        raise ValueError(f"x must be a vector with one value per row; got shape {x.shape}")
    basis = basis_class.from_knots(knots, degree, x)
    block = basis.build_block(x).cache_interval_indices()
    local_basis = basis.local_coefficients.reshape(-1, basis.size)
    counts = jnp.ones(len(x)) if counts is None else counts
    sums = DesignMatrix((block,), (local_basis,), None, len(x)).rmatvec(counts).dense
    spec = _build_spec(basis, local_basis, sums / jnp.sum(counts))
    return build_model(spec, ModelColumns(smooths=(SmoothInput((x,)),)), [block])


def _build_spec(basis: Basis, local_basis: Array, means: Array) -> ModelSpec:
    """The working columns are the interior basis functions, and then the unpenalized functions."""
    size, nullity, interior = basis.size, basis.nullity, basis.interior
    rank = size - nullity
    to_free = jnp.hstack([np.eye(size)[:, interior], basis.null_space])
    local_interior = local_basis[:, interior]
    smooth = SmoothSpec((basis,), jnp.hstack([local_interior, local_basis @ basis.null_space]))

    (root,) = (root[:, interior] for root in basis.penalty_roots)
    penalty = crossprod(root, root)
    squares = basis.compute_column_scales(means)[interior] ** 2
    log_lam_range = _compute_log_lam_range(*lax.stop_gradient((penalty, squares)), size)

    functionals, null_logdet = basis.compute_fixed_effects(means)
    functionals = invert_small(functionals @ basis.null_space) @ functionals @ to_free

    to_coef, empty = basis.coefficient_map @ to_free, jnp.zeros((0, 0))
    reparameterization = Reparameterization(
        to_coef, invert_general(to_coef), empty, empty, -null_logdet, basis.reports_ml_scale
    )
    band = None
    if basis.band_width is not None:
        band = BandSpec(local_interior, penalty, np.eye(size, rank), basis.band_width)
    return ModelSpec(
        ColumnSpec(smooths=(smooth,)),
        MatrixPenalty(jnp.pad(penalty, (0, nullity))[None]),
        log_lam_range[None],
        np.eye(size, nullity, -rank),
        functionals.T,
        reparameterization,
        band,
    )


def _compute_log_lam_range(penalty: Array, squares: Array, size: int) -> Array:
    """Estimate the range from the extreme eigenvalues of `penalty` relative to diag(`squares`)."""
    largest = jnp.max(jnp.diag(penalty) / squares)
    smallest = 1 / (invert(penalty).inverse_diagonal @ squares)
    return -jnp.log(size * jnp.stack([largest, smallest]))
