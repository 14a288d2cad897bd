"""Quantile regression: the pinball loss, and the smoothed form of it that is minimized."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.base import Family, LossKind, QuadraticLoss, xlogx
from jaxsmooth.core.families.links import softplus
from jaxsmooth.core.numerics.pytrees import AnyArray


@dataclass(frozen=True)
class Quantile(Family):
    """η is the `quantile` of y. The deviance is twice the pinball loss."""

    quantile: AnyArray = 0.5

    loss_kind = LossKind.CALIBRATED
    links = ("identity",)
    is_location_family = True
    has_likelihood = has_sampler = False
    leaf_fields = ("quantile",)

    @property
    def methods(self) -> tuple[str, ...]:
        return ("reml", "ml")

    @property
    def uses_pseudo_data(self) -> bool:
        return True

    @property
    def parameters(self) -> dict[str, AnyArray]:
        return {"quantile": self.quantile}

    def with_quantile(self, quantile: Any) -> Self:
        if quantile is None:
            return self
        if not isinstance(quantile, Real) or not 0 < float(quantile) < 1:
            raise ValueError(
                f"quantile must be one number strictly between 0 and 1; got {quantile!r}"
            )
        return replace(self, quantile=float(quantile))

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        return (y - eta) * (self.quantile - (y < eta).astype(float))

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(y)

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        raise ValueError(
            "A quantile fit has no distribution for a prediction interval or a simulation. For a "
            "prediction interval, fit two quantiles, such as 0.025 and 0.975. Bootstrap with "
            'scheme="pairs" or cluster=.'
        )


class Calibration(NamedTuple):
    """The constants of a smoothed pinball loss. It is `WorkingSolution.shape`, as an array."""

    unit: Array  # a row's scale is unit·exp(the pilot's predictor)/√weight
    bandwidth: Array  # of the logistic kernel, in units of a row's scale
    probability: Array  # the level whose smoothed quantile is the unsmoothed target
    density: Array  # the expected curvature of the loss in a standardized residual
    learning_rate: Array  # the factor under which the score's variance is the expected curvature
    information: Array  # `density` after a small-sample correction, for the covariance


@dataclass(frozen=True, eq=False)
class SmoothedPinball(Family):
    """learning_rate·(h·softplus(z/h) − (1 − probability)·z), for z = (y − η)/scale and bandwidth h.

    It is the loss of one data set, whose rows have unit weights.

    Attributes:
        calibration: Its constants.
        scales: (n,) the rows' scales.
        pilot_coefs: The coefficients of the log scale.
        initial_residuals: (n,) y less the pilot's quantile, where a search starts.
    """

    calibration: Any = None
    scales: AnyArray = None
    pilot_coefs: Coefficients | None = None
    initial_residuals: AnyArray = None

    is_location_family = True
    has_likelihood = has_sampler = False
    leaf_fields = ("calibration", "scales", "pilot_coefs", "initial_residuals")

    def initialize_predictor(self, rows: Observations) -> Array:
        return rows.y - self.initial_residuals

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        _, bandwidth, probability, _, learning_rate, _ = self.calibration
        argument = (y - eta) / (self.scales * bandwidth)
        return learning_rate * bandwidth * (softplus(argument) - (1 - probability) * argument)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        _, bandwidth, probability, _, learning_rate, _ = self.calibration
        entropy = -xlogx(probability) - xlogx(1 - probability)
        return jnp.full_like(y, learning_rate * bandwidth * entropy)

    def compute_fisher_weights(
        self, expand_loss: Callable[[Array], QuadraticLoss], y: Array, mean: Array
    ) -> Array:
        peak_density = 1 / (4 * self.calibration.bandwidth)  # of the logistic kernel
        return expand_loss(mean).weights * self.calibration.information / peak_density

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        """The expected curvature."""
        *_, density, learning_rate, _ = self.calibration
        return rows.total_weights * learning_rate * density / self.scales**2
