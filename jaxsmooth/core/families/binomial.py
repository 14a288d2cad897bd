"""The binomial distribution."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import ExponentialFamily, xlogx
from jaxsmooth.core.families.links import softplus
from jaxsmooth.core.numerics.pytrees import AnyArray

SEPARATED_PREDICTOR = 25


class Binomial(ExponentialFamily):
    """y is a proportion of `weights` trials."""

    links = ("logit", "probit", "cloglog", "log")
    canonical_link = "logit"
    constrained_links = ("log",)
    edge_response = 1.0
    response_range = (
        "between 0 and 1 (for counts, write cbind(successes, failures), or give proportions with "
        "the numbers of trials as weights)"
    )
    weights_are_trials = counts_act_as_weights = True

    def check_response(self, y: AnyArray) -> AnyArray:
        return (y >= 0) & (y <= 1)

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        if self.is_canonical:
            return softplus(eta) - y * eta
        link = self.link_function
        return -y * link.compute_log_mean(eta) - (1 - y) * link.compute_log_complement(eta)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return -xlogx(y) - xlogx(1 - y)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        log_factorials = special.gammaln(jnp.stack([weights, weights * y, weights * (1 - y)]) + 1)
        log_coefficient = log_factorials[0] - log_factorials[1] - log_factorials[2]
        return log_coefficient - weights * self.compute_saturated_loss(y, dispersion)

    def is_perfectly_separated(self, rows: Observations, eta: Array) -> Array:
        is_present, mean = rows.counts != 0, self.link_function.inverse(eta)
        is_classified = (rows.y * (1 - rows.y) == 0) & (jnp.abs(rows.y - mean) < 0.5)
        is_extreme = jnp.abs(eta) > SEPARATED_PREDICTOR
        return jnp.all(~is_present | is_classified) & jnp.any(is_present & is_extreme)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        trials = jnp.maximum(jnp.round(weights), 1)
        return lax.cond(
            jnp.all(trials == 1),
            lambda: jax.random.bernoulli(key, mean).astype(float),
            lambda: jax.random.binomial(key, trials, mean) / trials,
        )
