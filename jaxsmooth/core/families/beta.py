"""The beta distribution."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import Family, QuadraticLoss
from jaxsmooth.core.families.stirling import compute_stirling_derivative, compute_stirling_error
from jaxsmooth.core.numerics.pytrees import AnyArray

SATURATED_NEWTON_STEPS = 8


class Beta(Family):
    """The variance is μ(1 − μ)/(1 + dispersion). Weights multiply the log-likelihood."""

    links = ("logit", "probit", "cloglog")
    response_range = (
        'strictly between 0 and 1 (family="quasibinomial" also accepts proportions of 0 and 1)'
    )

    @property
    def can_separate(self) -> bool:
        return False

    def check_response(self, y: AnyArray) -> AnyArray:
        return (y > 0) & (y < 1)

    def initialize_log_dispersion(self, rows: Observations) -> Array:
        rows, mean = lax.stop_gradient(rows), self.compute_mean_response(rows)
        variance = rows.total_weights @ (rows.y - mean) ** 2 / jnp.sum(rows.total_weights)
        return -jnp.log(variance / (mean * (1 - mean)) + 1e-12)

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        link = self.link_function
        log_means = jnp.stack([link.compute_log_mean(eta), link.compute_log_complement(eta)])
        return _compute_loss(y, log_means, dispersion)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        """The least loss, which is not at μ = y. Its minimizer needs no derivative."""
        logit = _solve_saturated_logit(*lax.stop_gradient((y, dispersion)))
        return _compute_loss(y, jax.nn.log_sigmoid(jnp.stack([logit, -logit])), dispersion)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        constant = jnp.log(dispersion / (2 * jnp.pi)) / 2 + compute_stirling_error(dispersion)
        log_density = constant - jnp.log(y * (1 - y)) - self.compute_saturated_loss(y, dispersion)
        return weights * log_density

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        return jnp.abs(expansion.weights)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        draws = jax.random.beta(key, mean * dispersion, (1 - mean) * dispersion)
        return jnp.clip(draws, 1e-300, 1 - 1e-16)  # rounding can give 0 and 1


@jax.jit
def _compute_loss(y: Array, log_means: Array, precision: Array) -> Array:
    """`log_means` stacks log μ and log(1 − μ)."""
    shapes, log_responses = precision * jnp.exp(log_means), jnp.stack([jnp.log(y), jnp.log1p(-y)])
    terms = shapes * (log_means - log_responses) - log_means / 2 + compute_stirling_error(shapes)
    return terms[0] + terms[1]


@jax.jit
def _solve_saturated_logit(y: Array, precision: Array) -> Array:
    """The logit of the μ at which ψ(μφ) − ψ((1 − μ)φ) = logit y."""

    def compute_residual(logit: Array) -> Array:
        shapes = precision * lax.logistic(jnp.stack([logit, -logit]))
        remainders = compute_stirling_derivative(shapes) - 0.5 / shapes
        return logit + remainders[0] - remainders[1] - special.logit(y)

    def take_newton_step(_: int, logit: Array) -> Array:
        residual, gradient = jax.jvp(compute_residual, (logit,), (jnp.ones_like(logit),))
        return logit - jnp.clip(residual / gradient, -2, 2)

    start = special.logit((y * precision + 0.25) / (precision + 0.5))
    return lax.fori_loop(0, SATURATED_NEWTON_STEPS, take_newton_step, start)
