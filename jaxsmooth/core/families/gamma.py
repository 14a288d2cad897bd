"""The gamma distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import ExponentialFamily, estimate_pearson_scale
from jaxsmooth.core.numerics.pytrees import AnyArray

MIN_STIRLING_SHAPE = 1e3


class Gamma(ExponentialFamily):
    """The variance is dispersion·μ²/weight."""

    links = ("log", "inverse", "identity")
    canonical_link = "inverse"
    constrained_links = ("inverse", "identity")
    response_range = "positive"
    has_scale = True

    def check_response(self, y: AnyArray) -> AnyArray:
        return y > 0

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        log_ratio = jnp.log(y) - self.link_function.compute_log_mean(eta)
        return jnp.expm1(log_ratio) - log_ratio

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        shape = weights / dispersion
        # The exact form loses its digits as the noise vanishes; Stirling's series does not.
        is_small = shape < MIN_STIRLING_SHAPE
        small, large = jnp.where(is_small, shape, 1), jnp.where(is_small, 1, shape)
        exact = small * (jnp.log(small) - 1) - special.gammaln(small)
        series = jnp.log(large / (2 * jnp.pi)) / 2 - 1 / (12 * large) + large**-3 / 360
        return jnp.where(is_small, exact, series) - jnp.log(y)

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        return estimate_pearson_scale(rows, compute_mean(), edf, jnp.square)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        shape = weights / dispersion
        return mean * jax.random.gamma(key, shape) / shape
