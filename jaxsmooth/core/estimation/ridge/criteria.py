"""Selection of k by GCV, leave-one-out CV or REML, as the λ of a model with an identity penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import build_criterion, build_score, to_likelihood_units
from jaxsmooth.core.estimation.ridge.design import RidgeSystem, StandardizedDesign
from jaxsmooth.core.estimation.ridge.rules import SelectedK
from jaxsmooth.core.estimation.search_space import (
    MIN_SEARCH_COORDINATE,
    FixedParameters,
    SearchSpace,
    attach_stationarity_jvp,
)
from jaxsmooth.core.factorizations.base import CriterionTerms
from jaxsmooth.core.factorizations.dense import DenseFactorization
from jaxsmooth.core.factorizations.spectral import SpectralFactorization
from jaxsmooth.core.model.cross_products import CrossProducts, Totals
from jaxsmooth.core.model.penalties import DiagonalPenalty, MatrixPenalty
from jaxsmooth.core.model.working_model import Reparameterization, WorkingModel
from jaxsmooth.core.numerics.linalg import eigh
from jaxsmooth.core.numerics.status import Status

CRITERIA = ("gcv", "loocv", "reml")
GRID_SIZE = 64
K_RANGE_FACTOR = 1e7  # k ranges from the smallest eigenvalue over this to the largest times this
BOUNDARY_TOLERANCE = 1e-7  # in log-likelihood: a bound this close to the minimum is selected
RSS_FLOOR = 1e-28  # added to the residual sum of a unit-length y, so that its log is finite


@dataclass(frozen=True)
class _RidgeSpectralFactorization(SpectralFactorization):
    """The spectral form with λ₀ = 1, whose residual sum is that of k = 0 plus the effect of k.

    Subtracting the explained sum from y'y would cancel the RSS of a nearly interpolating fit.
    """

    correlation_eigenvalues: Array  # of R; 0 where they are rounding error
    explained_squares: Array  # by each eigenvector of R, at k = 0

    @classmethod
    def from_system(cls, design: StandardizedDesign, system: RidgeSystem, y: Array) -> Self:
        """An identity penalty needs no whitening: the eigenvectors of R diagonalize the system."""
        values, vectors = eigh(system.matrix[1:, 1:])
        values = jnp.where(values > 100 * system.jitter, values, 0)
        theta = design.solve_least_squares(system, 0.0, y)
        products = _compute_products(design, system.matrix, y, theta)
        alpha, norms = theta[1:] @ vectors, jnp.sqrt(1 + values)
        return cls(
            model=_build_model(design),
            products=products._replace(centering_coefficients=jnp.zeros(len(theta))),
            reference_log_lam=jnp.zeros(1),
            logdet=jnp.sum(jnp.log1p(values)),
            eigenvalues=jnp.append(0, 1 / (1 + values)),
            eigenvectors=block_diag(1.0, vectors / norms),
            rotated_rhs=jnp.append(theta[0], values * alpha / norms),
            correlation_eigenvalues=values,
            explained_squares=values * alpha**2,
        )

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        ratio = self.correlation_eigenvalues * jnp.exp(-params[0])
        rss = self.products.response_squares + jnp.sum(self.explained_squares / (1 + ratio))
        return CriterionTerms(jnp.sum(jnp.log1p(ratio)), rss)


def minimize_criterion(
    rule: str, design: StandardizedDesign, system: RidgeSystem, y: Array
) -> SelectedK:
    """The k that minimizes `rule` for the weighted response `y`. `system` is that of k = 0."""
    total_squares = lax.stop_gradient(design.counts @ y**2)
    y = y * lax.rsqrt(jnp.where(total_squares > 0, total_squares, 1))
    log_k, theta, status = _search_log_k(rule, *lax.stop_gradient((design, system, y)))
    is_free = status != Status.BOUNDARY
    # The equations are evaluated on a bound too, where k = 1 keeps them finite.
    interior_log_k = attach_stationarity_jvp(
        partial(_compute_criterion_gradient, rule),
        jnp.where(is_free, log_k, 0),
        is_free[None],
        jnp.ones(1),
        (design, system.matrix, y, theta),
    )
    return SelectedK(jnp.exp(jnp.where(is_free, interior_log_k, log_k)[0]), status, jnp.array(0))


def _search_log_k(
    rule: str, design: StandardizedDesign, system: RidgeSystem, y: Array
) -> tuple[Array, Array, Array]:
    """log k (1,), the coefficients θ at that k, and a `Status` code. Not differentiable."""
    factorization = _RidgeSpectralFactorization.from_system(design, system, y)
    eigenvalues = factorization.correlation_eigenvalues
    is_null = eigenvalues == 0
    objective = _build_objective(rule, factorization, y, design.counts)

    # Integers, so that a k on its bound does not move with the data.
    min_k = jnp.min(jnp.where(is_null, 1, eigenvalues)) / K_RANGE_FACTOR
    min_solvable_k = 1e3 * system.jitter * jnp.sum(is_null)
    max_k = (jnp.max(eigenvalues) + 0.5) * K_RANGE_FACTOR
    bounds = jnp.ceil(jnp.log(jnp.stack([max_k, jnp.maximum(min_k, min_solvable_k)])))[:, None]
    upper = bounds[0] + np.log(MIN_SEARCH_COORDINATE)
    space = SearchSpace(upper, bounds[1], jnp.ones(()), jnp.zeros(0, int), FixedParameters(), 0.0)
    x, converged = space.search(objective, GRID_SIZE, None, vectorized=rule != "loocv")

    candidates = jnp.concatenate([bounds, space.to_parameters(x)[None]])
    values = jax.vmap(objective)(candidates)
    is_reached = jnp.concatenate([x <= space.box.lower, x >= space.box.upper])
    is_selected_bound = is_reached | (values[:2] <= values[2] + BOUNDARY_TOLERANCE)
    log_k = candidates[jnp.argmax(jnp.append(is_selected_bound, True))]
    status = jnp.where(converged, Status.CONVERGED, Status.NOT_CONVERGED)
    status = jnp.where(jnp.any(is_selected_bound), Status.BOUNDARY, status)
    return log_k, factorization.compute_coefficients(log_k).dense, status


def _compute_criterion_gradient(rule: str, log_k: Array, inputs: tuple) -> Array:
    """The derivative in `log_k` by Cholesky, since eigenvectors have none at tied eigenvalues."""
    design, gram, y, theta = inputs
    model = _build_model(design, as_matrix=True)
    factorization = DenseFactorization(model, _compute_products(design, gram, y, theta))
    objective = _build_objective(rule, factorization, y, design.counts)
    return jax.jvp(objective, (log_k,), (jnp.ones(1),))[1][None]


def _build_model(design: StandardizedDesign, as_matrix: bool = False) -> WorkingModel:
    """The standardized columns with the penalty D. Only leave-one-out CV reads the columns.

    `DenseFactorization` accepts penalized centering coefficients only with a penalty `as_matrix`.
    """
    size = len(design.center)
    identity, no_theta = np.eye(size), np.zeros((0, 0))
    intercept, diagonal = identity[:, :1], 1 - identity[0]
    penalty = (
        MatrixPenalty(np.diag(diagonal)[None])
        if as_matrix
        else DiagonalPenalty(diagonal[None], np.zeros(size))
    )
    return WorkingModel(
        DesignMatrix.from_matrix(design.to_matrix()),
        penalty,
        np.zeros((1, 2)),
        intercept,
        intercept,
        Reparameterization(identity, identity, no_theta, no_theta, 0.0, False),
    )


def _compute_products(
    design: StandardizedDesign, gram: Array, y: Array, theta: Array
) -> CrossProducts:
    """The cross-products of C and y − Cθ, computed without forming C."""
    residuals = y - design.matvec(theta)
    rhs = Coefficients(design.rmatvec(design.counts * residuals))
    return CrossProducts(Gram(gram), rhs, design.counts @ residuals**2 + RSS_FLOOR, theta)


def _build_objective(
    rule: str, factorization: DenseFactorization | SpectralFactorization, y: Array, counts: Array
) -> Callable[[Array], Array]:
    observations = Observations(y, jnp.ones_like(y), counts)
    totals = Totals(jnp.sum(counts), jnp.sum(counts), jnp.zeros(()))
    if rule != "loocv":
        return build_criterion(rule, factorization, observations, totals)
    compute_score = build_score(rule, factorization, observations, totals)
    return lambda log_k: to_likelihood_units(compute_score(log_k) + RSS_FLOOR, totals.n)
