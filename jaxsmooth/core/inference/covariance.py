"""The covariance of a fit's coefficients, from the Gaussian problem that has the same solution."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.design.design_matrix import Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.driver import build_gaussian_equivalent, compute_precision_correction
from jaxsmooth.core.estimation.solve import Solution, WorkingFit, as_operands
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.factorizations.dense import build_dense_factorization
from jaxsmooth.core.factorizations.diagonal import build_posterior_factorization
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.families.registry import resolve_family
from jaxsmooth.core.model.decorrelation import decorrelate
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.validation import as_float, use_standard_promotion


class Posterior(NamedTuple):
    """In the working basis. The coefficients' covariance is `scale` times `inverse`."""

    gram: Array  # C'WC of the ordinary columns
    inverse: Gram


@use_standard_promotion()
def covariance(
    model: Model,
    solution: Solution,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    family: str | Family | None = None,
    *,
    counts: ArrayLike | None = None,
    link: str | Link | None = None,
    t: ArrayLike | None = None,
) -> Array:
    """The Bayesian covariance σ²(C'WC + S)⁻¹ of `solution.coef`.

    The standard errors of the curve at columns B are `sqrt(sum(B @ covariance * B, axis=1))`.

    Args:
        model: The model that `solve` was given, with n rows and c columns.
        solution: Its result.
        y: The same (n,) responses.
        weights: The same (n,) precision weights.
        family: By default the solution's. A different one is an error.
        counts: The same (n,) frequencies.
        link: By default the solution's. A different one is an error.
        t: Huber's threshold; by default the solution's.

    Returns:
        A (c, c) matrix.
    """
    fit = solution.working
    requested = resolve_family(family or fit.family, link, "reml")
    if link is None:
        requested = replace(requested, link=fit.family.link)
    if requested.with_threshold(None) != fit.family.with_threshold(None):
        raise ValueError(
            f"family={family!r} and link={link!r} differ from those that the solution was fitted "
            "with. Omit both."
        )
    if t is not None:
        fit = fit._replace(family=fit.family.with_threshold(as_float(t)))
    return _compute_covariance(model.working, fit, *as_operands(y, weights, counts))


def compute_posterior(
    model: WorkingModel,
    rows: Observations,
    solution: WorkingSolution,
    correction: Gram | None = None,
) -> Posterior:
    """`rows` is the solution's Gaussian equivalent. `correction` is added to A's dense block."""
    model, rows = decorrelate(model, rows, solution.residual)
    centering, params = solution.coefs.dense * model.unpenalized, solution.selected.params
    if correction is None:
        factor = build_posterior_factorization(model, rows, centering)
        return Posterior(factor.products.gram.dense, factor.compute_inverse(params))
    dense, _ = build_dense_factorization(model, rows, centering)
    gram = dense.products.gram
    corrected = dense.with_gram(gram._replace(dense=gram.dense + correction.dense))
    return Posterior(gram.dense, corrected.compute_inverse(params))


@jax.jit
def _compute_covariance(model: WorkingModel, fit: WorkingFit, *data: Any) -> Array:
    rows = Observations.from_arguments(model.design.n, *data).fill_absent_responses()
    correction = compute_precision_correction(fit.family, model, rows, fit.solution, fit.options)
    rows = build_gaussian_equivalent(fit.family, model, rows, fit.solution)
    inverse = compute_posterior(model, rows, fit.solution, correction).inverse.dense
    to_coef = model.reparameterization.to_coef[:, : len(inverse)]
    return fit.solution.scale * to_coef @ inverse @ to_coef.T
