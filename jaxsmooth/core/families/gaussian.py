"""The normal distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import ExponentialFamily, LossKind


class Gaussian(ExponentialFamily):
    """The variance is dispersion/weight."""

    loss_kind = LossKind.QUADRATIC
    links = ("identity",)
    canonical_link = "identity"
    has_scale = has_additive_errors = counts_act_as_weights = True

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        return (y - eta) ** 2 / 2

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return jnp.log(weights / (2 * jnp.pi * dispersion)) / 2

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        return deviance / jnp.maximum(jnp.sum(rows.counts) - edf, 1e-9)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        sigma = self.get_sigma(dispersion, dispersion)
        return mean + sigma * jax.random.normal(key, mean.shape) / jnp.sqrt(weights)
