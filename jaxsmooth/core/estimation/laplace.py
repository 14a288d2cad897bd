"""A penalized likelihood near its mode: the quadratic expansion and the Laplace criteria."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.design.observations import PLACEHOLDER_RESPONSE, Observations
from jaxsmooth.core.estimation.criteria import (
    compute_edf_and_rss,
    compute_gcv_score,
    compute_laplace_criterion,
    compute_ubre_score,
    to_likelihood_units,
)
from jaxsmooth.core.estimation.search_space import SelectedParameters
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.estimation.working_problem import (
    add_offset,
    attach_mode_jvp,
    build_working_factorization,
)
from jaxsmooth.core.factorizations.base import CriterionTerms
from jaxsmooth.core.factorizations.dense import DenseFactorization, compute_invertible_gram
from jaxsmooth.core.families.base import Family, QuadraticLoss, ShapeFamily
from jaxsmooth.core.model.working_model import WorkingModel

MIN_BARRIER = 1e-8  # see `LikelihoodData.compute_barrier_direction`
# In logs, from its start: a negative binomial is by then a Poisson, and log Γ loses its digits.
MAX_DISPERSION_GROWTH = 13.3


def get_max_log_dispersion(family: Family, rows: Observations) -> Array | float:
    """A scale has the weights' unit, and so no bound."""
    if family.has_scale:
        return math.inf
    return family.initialize_log_dispersion(rows) + MAX_DISPERSION_GROWTH


def get_shape_coordinate(family: Family) -> Array | None:
    if not isinstance(family, ShapeFamily):
        return None
    return jnp.asarray(family.to_shape_coordinate(family.shape), float)


def is_shape_interior(family: Family) -> Array:
    """Whether the family has no shape, or one that is off the ends of its range."""
    if not isinstance(family, ShapeFamily):
        return jnp.array(True)
    coordinate, (lower, upper) = family.to_shape_coordinate(family.shape), family.shape_bounds
    return (coordinate > lower + 1e-12) & (coordinate < upper - 1e-12)


def _identity(value: Array) -> Array:
    return value


class WorkingProblem(NamedTuple):
    """The weighted least-squares problem at some η."""

    family: Family
    factor: DenseFactorization
    n: Array
    dispersion: Array
    fisher_gram: Gram | None  # under the expected weights, if they differ and the edf is needed
    barrier_free_gram: Gram | None  # without the barrier's weights, if there is one

    def solve(self, params: Array, ml: bool) -> tuple[CriterionTerms, Callable[[], Coefficients]]:
        """As `DenseFactorization.solve`. The log-determinant omits a barrier."""
        terms, compute_coefficients = self.factor.solve(params, ml)
        if self.barrier_free_gram is not None:
            logdet = self.factor.with_gram(self.barrier_free_gram).summarize(params, ml).logdet
            terms = terms._replace(logdet=logdet)
        return terms, compute_coefficients

    def compute_edf_and_deviance(self, params: Array) -> tuple[Array, Array]:
        edf, deviance = compute_edf_and_rss(self.factor, params)
        if self.fisher_gram is not None:
            edf = compute_edf_and_rss(self.factor.with_gram(self.fisher_gram), params)[0]
        return edf, deviance

    def compute_prediction_error(self, params: Array, wrap_deviance: Callable = _identity) -> Array:
        """GCV, or UBRE where the scale is known."""
        edf, deviance = self.compute_edf_and_deviance(params)
        compute_score = compute_gcv_score if self.family.has_scale else compute_ubre_score
        return compute_score(wrap_deviance(deviance), edf, self.n)

    def compute_criterion(
        self, method: str, params: Array, wrap_deviance: Callable = _identity
    ) -> Array:
        """In units of log-likelihood, and without the saturated log-likelihood."""
        if method == "gcv":
            score = self.compute_prediction_error(params, wrap_deviance)
            return (
                to_likelihood_units(score, self.n) if self.family.has_scale else self.n / 2 * score
            )
        logdet, deviance = self.solve(params, method == "ml")[0]
        terms = CriterionTerms(logdet, wrap_deviance(deviance))
        return self.compute_likelihood_criterion(method, terms)

    def compute_likelihood_criterion(self, method: str, terms: CriterionTerms) -> Array:
        scale = self.dispersion if self.family.has_scale else jnp.ones(())
        return compute_laplace_criterion(method, self.factor.model, terms, scale)


class LikelihoodData(NamedTuple):
    """A model's data, and a value of the family's dispersion. `eta` never includes the offset."""

    family: Family
    model: WorkingModel
    rows: Observations
    dispersion: Array

    def with_shape_coordinate(self, coordinate: Array | None) -> "LikelihoodData":
        """The data at this value of `ShapeFamily.to_shape_coordinate`; None keeps the shape."""
        if coordinate is None:
            return self
        assert isinstance(self.family, ShapeFamily)
        shape = self.family.from_shape_coordinate(coordinate)
        return self._replace(family=self.family.with_shape(shape))

    def compute_mean(self, eta: Array) -> Array:
        return self.family.link_function.inverse(add_offset(self.model, eta))

    def compute_barrier_direction(self) -> Array:
        """From each response on the edge of the mean's range to the mean response; else 0.

        The loss of such a row does not keep its mean in range. Moving its response inward by a
        small fraction of this direction adds a logarithmic barrier that does.
        """
        edge = self.family.edge_response
        assert edge is not None
        return (self.rows.y == edge) * (self.family.compute_mean_response(self.rows) - edge)

    def expand_loss(
        self, eta: Array, in_search: bool = False, barrier: Array | float = MIN_BARRIER
    ) -> QuadraticLoss:
        """The weighted loss of each row at η, with its score and its curvature."""
        compute_loss, ones = self._build_loss(eta, in_search, barrier), jnp.ones_like(eta)
        (loss, gradient), (_, curvature) = jax.jvp(
            lambda eta: jax.jvp(compute_loss, (eta,), (ones,)), (eta,), (ones,)
        )
        return QuadraticLoss(loss, -gradient, curvature)

    def compute_losses(self, eta: Array, in_search: bool = True) -> Array:
        """The weighted loss of each row at η."""
        return self._build_loss(eta, in_search, MIN_BARRIER)(eta)

    def _build_loss(
        self, eta: Array, in_search: bool, barrier: Array | float
    ) -> Callable[[Array], Array]:
        """The rows' weighted losses, as a function of a predictor near `eta`."""
        family, model, (y, weights, counts), dispersion = self
        if family.needs_barrier:
            y = y + barrier * self.compute_barrier_direction()
        # An absent row may lie where the loss is undefined. Elsewhere its count has a derivative,
        # which a search does not need.
        is_ignored = counts == 0
        if not in_search:
            is_ignored &= ~jnp.isfinite(family.compute_loss(y, add_offset(model, eta), dispersion))

        def compute_loss(eta: Array) -> Array:
            placeholder = family.link_function.forward(jnp.array(PLACEHOLDER_RESPONSE))
            eta = jnp.where(is_ignored, placeholder, add_offset(model, eta))
            return family.compute_weighted_loss(Observations(y, weights, counts), eta, dispersion)

        return compute_loss

    def compute_fisher_weights(self, eta: Array) -> Array:
        def expand_loss(y: Array) -> QuadraticLoss:
            return self._replace(rows=self.rows._replace(y=y)).expand_loss(eta)

        return self.family.compute_fisher_weights(expand_loss, self.rows.y, self.compute_mean(eta))

    def compute_barrier_free_weights(self, expansion: QuadraticLoss, eta: Array) -> Array:
        """The curvature of the loss alone, where `expansion` includes the barrier's.

        A constrained maximum need not have a definite Hessian, so there it is made positive.
        """
        weights = self.expand_loss(eta, barrier=0.0).weights
        is_active = jnp.sum(expansion.weights - weights) > 1e-3 * jnp.sum(jnp.abs(weights))
        return jnp.where(is_active, jnp.abs(weights), weights)

    def compute_deviances(self, expansion: QuadraticLoss) -> Array:
        return self.family.compute_deviances(expansion, self.rows, self.dispersion)

    def compute_saturated_loglik(self) -> Array:
        y, weights, counts = self.rows
        return counts @ self.family.compute_saturated_loglik(y, weights, self.dispersion)

    def build_working_problem(
        self,
        eta: Array,
        needs_edf: bool,
        expansion: QuadraticLoss | None = None,
        deviance: Array | None = None,
    ) -> WorkingProblem:
        """`expansion` and `deviance` replace the true ones at η."""
        family, model, rows, dispersion = self
        expansion = self.expand_loss(eta) if expansion is None else expansion
        deviance = jnp.sum(self.compute_deviances(expansion)) if deviance is None else deviance
        fisher_gram = barrier_free_gram = None
        if needs_edf and not family.is_canonical:
            fisher_gram = model.design.compute_gram(self.compute_fisher_weights(eta))
        if family.needs_barrier:
            weights = self.compute_barrier_free_weights(expansion, eta)
            barrier_free_gram, _ = compute_invertible_gram(model, weights)
        factor, n = (
            build_working_factorization(model, eta, expansion, deviance),
            jnp.sum(rows.counts),
        )
        return WorkingProblem(family, factor, n, dispersion, fisher_gram, barrier_free_gram)

    def linearize(self, eta: Array) -> Observations:
        """The working response and the Fisher weights at η."""
        counts = self.rows.counts
        data = self._replace(rows=self.rows._replace(counts=(counts != 0).astype(float)))
        weights = data.compute_fisher_weights(eta)
        weights = jnp.where(weights > 0, weights, 1e-100)
        y = add_offset(self.model, eta) + data.expand_loss(eta).score / weights
        return Observations(y, weights, counts)

    def attach_mode_jvp(self, eta: Array, params: Array) -> Array:
        """`eta`, the mode for `params`, with the derivatives of a mode that follows them."""
        return attach_mode_jvp(LikelihoodData.expand_loss, eta, params, self)

    def compute_negative_loglik(self, method: str, problem: WorkingProblem, params: Array) -> Array:
        """The Laplace approximation of ML under "ml", and else of REML."""
        criterion = problem.compute_criterion("ml" if method == "ml" else "reml", params)
        return criterion - self.compute_saturated_loglik()

    def build_solution(
        self, method: str, eta: Array, selected: SelectedParameters, status: Array
    ) -> WorkingSolution:
        problem, params = self.build_working_problem(eta, needs_edf=True), selected.params
        edf, deviance = problem.compute_edf_and_deviance(params)
        scale = self.family.estimate_scale(
            self.rows, lambda: self.compute_mean(eta), deviance, edf, self.dispersion
        )
        loglik = -self.compute_negative_loglik(method, problem, params)
        coefs = problem.factor.compute_coefficients(params)
        loglik = loglik if self.family.has_likelihood else jnp.full((), jnp.nan)
        shape = self.family.shape if isinstance(self.family, ShapeFamily) else None
        return WorkingSolution(
            coefs, selected, edf, scale, self.dispersion, loglik, status, shape=shape
        )
