"""Huber's loss: normal errors, contaminated by outliers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Real
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import Family, LossKind
from jaxsmooth.core.families.gaussian import Gaussian
from jaxsmooth.core.numerics.huber import compute_huber_error_scale, huber_loss
from jaxsmooth.core.numerics.pytrees import AnyArray

RESOLUTION = 1e-12  # of a residual, relative to the fitted values


def check_huber_threshold(t: Any) -> None:
    if isinstance(t, bool) or not isinstance(t, Real) or not float(t) > 0:
        raise ValueError(f"t must be a positive number, Huber's threshold such as 1.5; got {t!r}")


class ScaleModel(Enum):
    """How the robust scale of a model with smooths, and no formula for log σ, is fitted."""

    AUTOMATIC = "automatic"  # `SMOOTH` if a test rejects `CONSTANT`
    CONSTANT = "constant"
    SMOOTH = "smooth"  # log s has the columns and penalties of the mean


def get_scale_model(family: Family) -> ScaleModel:
    return family.scale_model if isinstance(family, Huber) else ScaleModel.CONSTANT


def replace_scale_model(family: Family, scale_model: ScaleModel) -> Family:
    """`family` with `scale_model`, if it has that option."""
    return replace(family, scale_model=scale_model) if isinstance(family, Huber) else family


@dataclass(frozen=True)
class Huber(Gaussian):
    """The dispersion is the robust scale s, and residuals are clipped at ±t·s."""

    t: AnyArray = 1.5  # a pytree leaf, so that it is differentiable and compiles nothing
    scale_model: ScaleModel = ScaleModel.AUTOMATIC

    loss_kind = LossKind.ROBUST
    has_likelihood = counts_act_as_weights = False
    sigma_label = "robust scale"

    def tree_flatten(self) -> tuple[tuple, Any]:
        return (self.t,), replace(self, t=None)

    @classmethod
    def tree_unflatten(cls, static: Any, children: tuple) -> Self:
        return static.with_threshold(*children)

    @property
    def inlier_probability(self) -> Array:
        """P(|Z| < t), the mean of ψ′ for normal errors."""
        return erf(self.t / jnp.sqrt(2))

    def with_threshold(self, t: AnyArray) -> Self:
        return replace(self, t=t)

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        return huber_loss(y - eta, self.t * dispersion)

    def replace_zero_scale(self, rows: Observations, mean: Array, dispersion: Array) -> Array:
        """The robust scale `dispersion`, or the resolution of the residuals where that is 0."""
        fit_size = jnp.sqrt(rows.total_weights @ mean**2 / jnp.sum(rows.counts))
        resolution = RESOLUTION * lax.stop_gradient(fit_size) + 1e-40
        return jnp.where(dispersion > 0, dispersion, resolution)

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        """Huber's asymptotic variance, for weights multiplied by `inlier_probability`."""
        mean = compute_mean()
        unit = self.replace_zero_scale(rows, mean, dispersion)
        standardized = jnp.sqrt(rows.weights) * (rows.y - mean) / unit
        relative_error = compute_huber_error_scale(standardized, rows.counts, self.t, edf)
        return self.inlier_probability * (unit * jnp.where(dispersion > 0, relative_error, 1)) ** 2

    def get_dispersion(self, scale: AnyArray, dispersion: AnyArray) -> AnyArray:
        return dispersion

    def get_sigma(self, scale: AnyArray, dispersion: AnyArray) -> AnyArray:
        return dispersion
