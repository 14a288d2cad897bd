"""The Tweedie distribution with a power between 1 and 2: a Poisson sum of gamma variables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import ExponentialFamily, ShapeFamily
from jaxsmooth.core.families.poisson import sample_poisson
from jaxsmooth.core.families.stirling import compute_stirling_error
from jaxsmooth.core.numerics.pytrees import AnyArray

TERM_INDICES = np.arange(1.0, 65.0)  # of the series, where its terms peak well before the last
NODE_SPACING = 0.8
NODES = NODE_SPACING * np.arange(-10.0, 11.0)  # in standard deviations from the peak, elsewhere


class Tweedie(ShapeFamily, ExponentialFamily):
    """The variance is dispersion·μᵖ/weight, with p = `shape`, and y = 0 has a probability."""

    links = ("log",)
    response_range = "at least 0"
    shape_name = "power"
    initial_shape = 1.5
    shape_range = (1.01, 1.99)  # as in mgcv's tw

    @property
    def can_separate(self) -> bool:
        return True

    def to_shape_coordinate(self, shape: AnyArray) -> AnyArray:
        """Linear, so that a change in y's unit is a linear map of the search's coordinates."""
        return 5 * shape

    def from_shape_coordinate(self, coordinate: AnyArray) -> AnyArray:
        return coordinate / 5

    def check_response(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def compute_log_deviance_unit(self, rows: Observations) -> Array:
        mean = self.compute_mean_response(rows)
        return (2 - self.shape) * jnp.log(jnp.where(mean > 0, mean, 1))

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        log_mean, p = self.link_function.compute_log_mean(eta), self.shape
        return jnp.exp((2 - p) * log_mean) / (2 - p) + y * jnp.exp((1 - p) * log_mean) / (p - 1)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        p = self.shape
        return (y > 0) * jnp.where(y > 0, y, 1) ** (2 - p) / ((2 - p) * (p - 1))

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        log_y, p = jnp.log(jnp.where(y > 0, y, 1)), self.shape
        log_peak = (2 - p) * log_y + jnp.log(weights / (dispersion * (2 - p)))
        return jnp.where(y > 0, _sum_log_series(jnp.where(y > 0, log_peak, 0), p) - log_y, 0)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        (count_key, size_key), p = jax.random.split(key), self.shape
        rate, gamma_shape = weights * mean ** (2 - p) / (dispersion * (2 - p)), (2 - p) / (p - 1)
        counts = sample_poisson(count_key, rate)
        total = jax.random.gamma(size_key, gamma_shape * jnp.maximum(counts, 1))
        return jnp.where(counts > 0, total * mean / (rate * gamma_shape), 0)


@jax.jit
def _sum_log_series(log_peak: Array, p: Array) -> Array:
    """log(y·density) at μ = y: a sum over the number j of gamma variables, with its peak near m.

    With α = (2 − p)/(p − 1) and Stirling's error s, term j is √α/2π times the exponential of
    −(j·log(j/m) − j + m)/(p − 1) − s(j) − s(αj). At a large m the terms vary slowly with j, so the
    sum equals its integral, which the trapezoidal rule in √j gives.
    """
    alpha, peak = (2 - p) / (p - 1), jnp.exp(log_peak)[:, None]
    is_small = peak + 7.5 * jnp.sqrt(peak * (p - 1)) < TERM_INDICES[-1]

    def compute_errors(j: Array) -> Array:
        return jnp.sum(compute_stirling_error(jnp.stack([j, alpha * j])), axis=0)

    j = jnp.asarray(TERM_INDICES)[None]
    exponents = (j * (log_peak[:, None] + 1 - jnp.log(j)) - peak) / (p - 1) - compute_errors(j)
    direct = jax.nn.logsumexp(exponents, axis=1)

    peak = jnp.where(is_small, TERM_INDICES[-1], peak)
    unit = jnp.sqrt((p - 1) / peak) / 2
    offsets = unit * NODES[None]  # √(j/m) − 1
    ratios = (1 + offsets) ** 2
    divergences = 2 * ratios * jnp.log1p(offsets) - offsets * (2 + offsets)
    terms = jnp.exp(-peak * divergences / (p - 1) - compute_errors(peak * ratios))
    integral = jnp.sum(terms * 2 * peak * (1 + offsets) * unit * NODE_SPACING, axis=1)
    return (
        jnp.where(is_small[:, 0], direct, jnp.log(integral)) + jnp.log(alpha / (4 * jnp.pi**2)) / 2
    )
