"""Any random effects, by Laplace's method on one factorization. The mode is `Coefficients`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.marginal.likelihood import (
    MAX_MODE_STEPS,
    MarginalLikelihood,
    MarginalParameters,
    ModeExpansion,
)
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.estimation.working_problem import build_working_factorization
from jaxsmooth.core.factorizations.base import CriterionTerms
from jaxsmooth.core.families.base import QuadraticLoss
from jaxsmooth.core.numerics.optimization.irls import IrlsStep, run_irls

# Within this change in η, the curvature under a logit or log link changes by less than a factor 2.
SAFE_STEP = 0.5
MAX_UNCHECKED_CHANGE = 1e-5  # of a final step that is not safe, since it gets no line search
PLACEHOLDER_DEVIANCE = 1.0  # keeps a residual sum above its rounding error when the penalty is 0


class SeveralFactorLikelihood(MarginalLikelihood):
    def initialize_mode(self, params: Array, coefs: Coefficients | None = None) -> Coefficients:
        if coefs is None:
            shapes = jax.eval_shape(self.model.design.rmatvec, self.rows.y)
            return jax.tree.map(jnp.zeros_like, shapes)
        return coefs._replace(dense=coefs.dense * (1 - self.model.unpenalized))

    def solve_mode(
        self, parameters: MarginalParameters, start: Coefficients, tolerance: float
    ) -> tuple[Coefficients, Array]:
        """Penalized IRLS on the random part of η."""
        fixed_effects, params, dispersion = parameters
        family, design, data = self.family, self.model.design, self.build_data(dispersion)
        fixed_predictor, scale = self.fixed_columns @ fixed_effects, self.get_scale(dispersion)

        def compute_loss(eta: Array) -> Array:
            return jnp.sum(data.compute_losses(fixed_predictor + eta))

        def compute_step(eta: Array, state: tuple[Coefficients, Array]) -> IrlsStep:
            expansion = data.expand_loss(fixed_predictor + eta, in_search=True)
            is_newton = family.is_canonical or state[1] < 1
            if not family.is_canonical:
                positive = family.compute_positive_weights(expansion, self.rows, dispersion)
                is_newton |= jnp.all(positive == expansion.weights)
                weights = jnp.where(is_newton, expansion.weights, positive)
                expansion = expansion._replace(weights=weights)
            mode = self._solve_working_problem(params, eta, expansion)[1]()
            step = design.matvec(mode) - eta
            change = jnp.abs(expansion.weights) @ step**2 / scale
            has_bounded_curvature = family.is_canonical and not family.can_leave_range
            is_safe = (jnp.max(jnp.abs(step)) < SAFE_STEP) & has_bounded_curvature
            converged = (
                is_newton & (change <= tolerance) & (is_safe | (change < MAX_UNCHECKED_CHANGE))
            )
            _, score, weights = expansion
            return IrlsStep(
                eta + step, compute_loss, score, weights, converged, (mode, change), is_safe
            )

        initial = (start, jnp.array(jnp.inf, float))
        _, (mode, change), converged = run_irls(
            compute_step, design.matvec(start), initial, MAX_MODE_STEPS
        )
        return mode, jnp.where(converged, change, jnp.inf)

    def solve_jacobian(self, jacobian: None, rhs: Coefficients) -> Coefficients:
        """At its fixed point a Newton step does not depend on the mode, so the Jacobian is I."""
        return rhs

    def compute_effects(self, params: Array, mode: Coefficients) -> Coefficients:
        return mode

    def expand_at_mode(
        self, parameters: MarginalParameters, mode: Coefficients, quadrature: Quadrature | None
    ) -> ModeExpansion:
        assert quadrature is None
        fixed_effects, params, dispersion = parameters
        data, random_predictor = self.build_data(dispersion), self.model.design.matvec(mode)
        eta = self.fixed_columns @ fixed_effects + random_predictor
        expansion = data.expand_loss(eta, self.in_search)
        terms, compute_mode = self._solve_working_problem(params, random_predictor, expansion)
        logdet = terms.logdet
        if (weights := self.compute_expected_weights(data, eta)) is not None:
            expected = expansion._replace(weights=weights)
            logdet = self._solve_working_problem(params, random_predictor, expected)[0].logdet
        # The mode minimizes the working problem, at the placeholder plus the penalty.
        total = jnp.sum(expansion.loss) + (terms.penalized_rss - PLACEHOLDER_DEVIANCE) / 2
        residual = jax.tree.map(jnp.subtract, mode, compute_mode())
        return ModeExpansion(total / self.get_scale(dispersion) + logdet / 2, residual, None)

    def _solve_working_problem(
        self, params: Array, eta: Array, expansion: QuadraticLoss
    ) -> tuple[CriterionTerms, Callable[[], Coefficients]]:
        """The random effects' weighted least-squares problem, at their part `eta` of η."""
        factor = build_working_factorization(self.model, eta, expansion, PLACEHOLDER_DEVIANCE)
        return factor.solve_random_effects(params)
