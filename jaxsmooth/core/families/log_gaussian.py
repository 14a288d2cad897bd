"""The normal distribution with a log link."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import Family, LossKind, QuadraticLoss
from jaxsmooth.core.families.gaussian import Gaussian


class LogGaussian(Gaussian):
    """The loss is not quadratic in η. The mean is positive, but y need not be."""

    loss_kind = LossKind.LIKELIHOOD
    links = ("log",)
    has_additive_errors = counts_act_as_weights = False

    @property
    def can_separate(self) -> bool:
        """A level whose responses have a negative mean has η = −∞."""
        return True

    def compute_mean_response(self, rows: Observations) -> Array:
        """The weighted mean of |y|, which has a logarithm."""
        return Family.compute_mean_response(self, rows._replace(y=jnp.abs(rows.y)))

    def initialize_predictor(self, rows: Observations) -> Array:
        mean = self.compute_mean_response(rows)
        return jnp.log((lax.stop_gradient(jnp.maximum(rows.y, 0)) + mean) / 2)

    def compute_log_deviance_unit(self, rows: Observations) -> Array:
        return 2 * jnp.log(self.compute_mean_response(rows))

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        return (y - jnp.exp(eta)) ** 2 / 2

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        """The larger of the curvature, μ² − μ(y − μ), and its expectation μ²."""
        return expansion.weights + jnp.maximum(expansion.score, 0)
