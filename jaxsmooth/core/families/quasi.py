"""Quasi-likelihoods: the Poisson and binomial variance functions, times an estimated scale."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import ExponentialFamily, estimate_pearson_scale
from jaxsmooth.core.families.binomial import Binomial
from jaxsmooth.core.families.poisson import Poisson


class QuasiFamily(ExponentialFamily):
    """The variance is dispersion·V(μ)/weight. As in mgcv, REML uses the quasi-likelihood."""

    has_scale = True
    has_likelihood = has_sampler = counts_act_as_weights = False
    compute_variance: Callable[[Array], Array]  # V

    @property
    def can_separate(self) -> bool:
        return self.link != "identity"

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return jnp.log(weights / dispersion) / 2

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        return estimate_pearson_scale(rows, compute_mean(), edf, self.compute_variance)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        raise ValueError(
            f"The {self.name} family gives only a mean and a variance, so it has no distribution "
            'for a prediction interval or a simulation. Bootstrap with scheme="pairs" or cluster=, '
            'or use a family with a distribution, such as "negbin", "tweedie" or "beta".'
        )


class QuasiPoisson(QuasiFamily, Poisson):
    """V(μ) = μ."""

    def compute_variance(self, mean: Array) -> Array:
        return mean


class QuasiBinomial(QuasiFamily, Binomial):
    """V(μ) = μ(1 − μ)."""

    def compute_variance(self, mean: Array) -> Array:
        return mean * (1 - mean)
