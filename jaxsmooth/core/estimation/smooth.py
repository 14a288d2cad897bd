"""A single smooth of one variable, directly from arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.bases.registry import get_basis_class
from jaxsmooth.core.estimation.solve import Solution, as_operands, resolve_options, solve_working
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.model.smooth_model import build_smooth_model
from jaxsmooth.core.numerics.validation import as_float, as_row_vector, use_standard_promotion

_build_model = jax.jit(build_smooth_model, static_argnames=("basis_class", "degree"))


@use_standard_promotion()
def smooth(
    x: ArrayLike,
    y: ArrayLike,
    knots: ArrayLike,
    weights: ArrayLike | None = None,
    bs: str = "cr",
    method: str = "reml",
    family: str | Family = "gaussian",
    log_lam: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    degree: int | None = None,
    link: str | Link | None = None,
    t: ArrayLike = 1.5,
    optimizer: Any = None,
) -> Solution:
    """Fit a penalized spline of `y` on `x`: `solve` for `spline_model(x, knots, bs, degree)`.

    For the Gaussian family it minimizes Σᵢ wᵢ(yᵢ − f(xᵢ))² + λ·penalty(f). The result is
    differentiable in `x`, `y`, `knots` and `weights`.

    Args:
        x: The predictor, (n,).
        y: The response, (n,).
        knots: An increasing vector, as for `spline_model`.
        weights: Precision weights, (n,). A row with weight 0 is omitted.
        bs: The name of the basis, as in a formula.
        method: The criterion that selects λ, as for `solve`.
        family: The name of a family, or a `Family`.
        log_lam: A fixed log λ. None selects it by `method`.
        counts: The number of copies of each row, (n,).
        degree: The spline's degree. None is the basis's default.
        link: The name of a link, or a `Link`. None is the family's default.
        t: The threshold of Huber's loss, in units of the robust scale.
        optimizer: An optax optimizer to use instead of Newton's method.

    Returns:
        A `Solution`. `basis(new_x, knots, bs, degree) @ solution.coef` is f, on the link's scale.

    >>> x = jnp.linspace(0, 1, 100)
    >>> solution = smooth(x, jnp.sin(6 * x) + jnp.cos(99 * x) / 9, jnp.linspace(0, 1, 10))
    >>> bool(5 < solution.edf < 10)
    True
    """
    arrays = as_operands(x, knots, y, weights, counts, log_lam, t)
    basis_class = get_basis_class(bs)
    degree = basis_class.resolve_degree(degree)
    options = resolve_options(method, family, link, optimizer)
    return _fit_smooth(*arrays, basis_class, degree, **options)


@use_standard_promotion()
def spline_model(
    x: ArrayLike, knots: ArrayLike, bs: str = "cr", degree: int | None = None
) -> Model:
    """Build the model of one smooth, including the constant.

    Args:
        x: The predictor, (n,).
        knots: An increasing vector. For "cr", "cc" and "ps" it is mgcv's full vector, and the
            coefficients are the function's values at the knots, or those of the B-splines. For
            "trunc" it is the interior knots κ, and the coefficients are those of 1, x, …, xᵈ and
            then each (x − κ)₊ᵈ.
        bs: The name of the basis, as in a formula.
        degree: The spline's degree d. None is the basis's default.

    Returns:
        A `Model` with an (n, c) design and one penalty, differentiable in `x` and `knots`.
    """
    arrays, basis_class = as_operands(x, knots), get_basis_class(bs)
    degree = basis_class.resolve_degree(degree)
    return Model.from_working_model(_build_model(*arrays, None, basis_class, degree))


@use_standard_promotion()
def basis(x: ArrayLike, knots: ArrayLike, bs: str = "cr", degree: int | None = None) -> Array:
    """Evaluate the basis functions that the coefficients of `smooth` multiply.

    Beyond the knots, "cr" and "ps" are linear, "cc" is periodic, and "trunc" is polynomial.

    Args:
        x: The evaluation points, of any shape.
        knots: An increasing vector, as for `spline_model`.
        bs: The name of the basis, as in a formula.
        degree: The spline's degree. None is the basis's default.

    Returns:
        An array of shape (*x.shape, c).
    """
    x = as_float(x)
    design = spline_model(x.ravel(), knots, bs, degree).design
    return design.reshape(*x.shape, -1)


@partial(jax.jit, static_argnames=("basis_class", "degree", "options", "family"))
def _fit_smooth(
    x: Array,
    knots: Array,
    y: Array,
    weights: Any,
    counts: Any,
    log_lam: Any,
    t: Any,
    basis_class: type[Basis],
    degree: int | None,
    **static: Any,
) -> Solution:
    x, knots = as_float(x), as_float(knots)
    row_counts = None if counts is None else as_row_vector("counts", counts, len(x))
    if weights is not None:
        has_weight = as_row_vector("weights", weights, len(x)) != 0
        row_counts = (1.0 if row_counts is None else row_counts) * has_weight
    is_finite = jnp.isfinite(x)
    is_usable = is_finite if row_counts is None else is_finite | (row_counts == 0)
    valid = jnp.all(is_usable) & jnp.all(jnp.diff(knots) > 0)
    x = jnp.where(is_finite, x, knots[0])
    model = build_smooth_model(x, knots, row_counts, basis_class, degree)
    return solve_working(model, y, weights, counts, log_lam, None, t, valid=valid, **static)
