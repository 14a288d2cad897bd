"""Link functions, with the logarithms that a log-likelihood needs in a stable form."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxsmooth.core.numerics.derivatives import define_custom_jvp

Elementwise = Callable[[Array], Array]


@dataclass(frozen=True)
class Link:
    """A link function, η = forward(μ) and μ = inverse(η).

    Args:
        name: The name that summaries show.
        forward: An elementwise JAX function from the mean to the linear predictor.
        inverse: Its inverse.
        stable_log: log μ as a function of η, where that avoids overflow.
        stable_log_complement: log(1 − μ) as a function of η, where that avoids rounding error.
    """

    name: str
    forward: Elementwise
    inverse: Elementwise
    stable_log: Elementwise | None = None
    stable_log_complement: Elementwise | None = None

    def compute_log_mean(self, eta: Array) -> Array:
        return self.stable_log(eta) if self.stable_log else jnp.log(self.inverse(eta))

    def compute_log_complement(self, eta: Array) -> Array:
        stable = self.stable_log_complement
        return stable(eta) if stable else jnp.log1p(-self.inverse(eta))


@jax.jit
def _compute_softplus(x: Array) -> Array:
    """log(1 + exp(x)). XLA's CPU logarithm is not vectorized, and this series is.

    With u = 1 + exp(−|x|) and s = (u − √2)/(u + √2), log u = log √2 + 2·atanh(s), and |s| < 0.18.
    """
    u = 1 + jnp.exp(-jnp.abs(x))
    s = (u - math.sqrt(2)) / (u + math.sqrt(2))
    square = s * s
    series = 2 / 19 * square + 2 / 17
    for power in range(15, 0, -2):
        series = series * square + 2 / power
    return jnp.maximum(x, 0) + (math.log(2) / 2 + s * series)


# Unlike those of `jax.nn.softplus`, these derivatives evaluate no logarithm.
softplus: Callable = define_custom_jvp(
    _compute_softplus,
    lambda primals, tangents: (softplus(*primals), tangents[0] * lax.logistic(*primals)),
)


def _identity(x: Array) -> Array:
    return x


def _invert_cloglog(eta: Array) -> Array:
    return -jnp.expm1(-jnp.exp(eta))


LINKS = {
    link.name: link
    for link in [
        Link("identity", _identity, _identity),
        Link("log", jnp.log, jnp.exp, _identity, lambda x: jnp.log(-jnp.expm1(x))),
        Link("inverse", jnp.reciprocal, jnp.reciprocal),
        Link("sqrt", jnp.sqrt, jnp.square, lambda x: 2 * jnp.log(x)),
        Link("logit", special.logit, lax.logistic, lambda x: -softplus(-x), lambda x: -softplus(x)),
        Link(
            "probit", special.ndtri, special.ndtr, special.log_ndtr, lambda x: special.log_ndtr(-x)
        ),
        Link(
            "cloglog",
            lambda mean: jnp.log(-jnp.log1p(-mean)),
            _invert_cloglog,
            None,
            lambda x: -jnp.exp(x),
        ),
    ]
}
