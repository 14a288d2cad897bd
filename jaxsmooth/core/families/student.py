"""Student's t distribution, with an estimated scale and degrees of freedom."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import QuadraticLoss, ShapeFamily
from jaxsmooth.core.families.order_statistics import clip_outliers
from jaxsmooth.core.families.stirling import compute_stirling_error
from jaxsmooth.core.numerics.pytrees import AnyArray


class Student(ShapeFamily):
    """√weight·(y − μ)/σ has `shape` degrees of freedom, and the dispersion is σ².

    The loss is σ² times minus the log-likelihood, so λ has the meaning that it has in a Gaussian
    fit.
    """

    links = ("identity",)
    is_location_family = True
    shape_name = "df"
    initial_shape = 6.0
    shape_range = (1e6, 3.0)  # the lower limit is that of mgcv's scat

    def to_shape_coordinate(self, shape: AnyArray) -> AnyArray:
        """The log-likelihood is nearly quadratic in 1/ν, including at the normal limit."""
        return 10 / shape

    def from_shape_coordinate(self, coordinate: AnyArray) -> AnyArray:
        return 10 / coordinate

    def initialize_predictor(self, rows: Observations) -> Array:
        return super().initialize_predictor(rows._replace(y=clip_outliers(rows.y, rows.counts)))

    def initialize_log_dispersion(self, rows: Observations) -> Array:
        rows = rows._replace(y=clip_outliers(rows.y, rows.counts))
        squares = (rows.y - self.compute_mean_response(rows)) ** 2
        return jnp.log(rows.total_weights @ squares / jnp.sum(rows.counts) + 1e-40)

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        ratio = (y - eta) ** 2 / (self.shape * dispersion)
        return dispersion * (self.shape + 1) / 2 * jnp.log1p(ratio)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        half_df = jnp.asarray(self.shape / 2)
        errors = compute_stirling_error(jnp.stack([half_df + 0.5, half_df]))
        excess = half_df * jnp.log1p(0.5 / half_df) - 0.5 + errors[0] - errors[1]
        return excess + jnp.log(weights / (2 * jnp.pi * dispersion)) / 2

    def compute_fisher_weights(
        self, expand_loss: Callable[[Array], QuadraticLoss], y: Array, mean: Array
    ) -> Array:
        return expand_loss(mean).weights * self.shape / (self.shape + 3)

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        """The EM algorithm's weights, (ν + 1)/(ν + r²/σ²), whose parabola majorizes the loss."""
        counts, df = jnp.where(rows.counts == 0, 1, rows.counts), self.shape
        log_ratio = 2 * expansion.loss / (counts * dispersion * (df + 1))
        return rows.total_weights * (df + 1) / df * jnp.exp(-log_ratio)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        return mean + jnp.sqrt(dispersion / weights) * jax.random.t(key, self.shape, mean.shape)
