"""The negative binomial distribution."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxsmooth.core.families.base import xlogx
from jaxsmooth.core.families.poisson import Poisson


class NegativeBinomial(Poisson):
    """The variance is μ + μ²/dispersion."""

    canonical_link = ""
    counts_act_as_weights = False

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        link = self.link_function
        log_ratio = jnp.log1p(link.inverse(eta) / dispersion)
        return (y + dispersion) * log_ratio - y * link.compute_log_mean(eta)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return (y + dispersion) * jnp.log1p(y / dispersion) - xlogx(y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        log_rising_factorial = special.gammaln(y + dispersion) - special.gammaln(dispersion)
        log_coefficient = log_rising_factorial - y * jnp.log(dispersion) - special.gammaln(y + 1)
        return weights * (log_coefficient - self.compute_saturated_loss(y, dispersion))

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        gamma_key, poisson_key = jax.random.split(key)
        rate = mean * jax.random.gamma(gamma_key, dispersion, mean.shape) / dispersion
        return super().sample(poisson_key, rate, weights, dispersion)
