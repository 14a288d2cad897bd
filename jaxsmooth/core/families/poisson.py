"""The Poisson distribution."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxsmooth.core.families.base import ExponentialFamily, xlogx
from jaxsmooth.core.numerics.pytrees import AnyArray


class Poisson(ExponentialFamily):
    """The variance is μ."""

    links = ("log", "sqrt", "identity")
    canonical_link = "log"
    constrained_links = ("sqrt", "identity")
    edge_response = 0.0
    response_range = "at least 0"
    counts_act_as_weights = True

    def check_response(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        return self.link_function.inverse(eta) - y * self.link_function.compute_log_mean(eta)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return y - xlogx(y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * (self.compute_saturated_loss(y, dispersion) + special.gammaln(y + 1))

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        return sample_poisson(key, mean)


def sample_poisson(key: Array, mean: Array) -> Array:
    # jax.random.poisson takes only threefry keys.
    key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.random.poisson(key, mean).astype(float)
