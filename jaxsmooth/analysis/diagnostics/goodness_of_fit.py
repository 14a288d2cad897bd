"""R², the null deviance and the share of it that a fit explains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsmooth.fitting.estimate import Estimate

MAX_NEWTON_STEPS = 50
MAX_HALVINGS = 30
DIFFERENCE_STEP = 0.01  # in standard errors of the intercept
TOLERANCE = 1e-10  # on the relative decrease of the deviance


class GoodnessOfFit(NamedTuple):
    residual_df: float
    null_deviance: float
    deviance_explained: float
    r_squared: float
    adjusted_r_squared: float


def compute_goodness_of_fit(estimate: Estimate) -> GoodnessOfFit:
    """The measures of `summary.gam`. A ratio is NaN if the response is constant."""
    frame, null_deviance = estimate.builder.table, _compute_null_deviance(estimate)
    residual_df = frame.n - float(estimate.solution.edf)
    root_weights = 1 if frame.weights is None else np.sqrt(frame.weights)
    residuals = root_weights * (frame.y - estimate.mean)
    deviations = root_weights * (frame.y - np.average(frame.y, weights=frame.weights))
    return GoodnessOfFit(
        residual_df,
        null_deviance,
        _compute_explained_share(estimate.compute_deviances(estimate.eta).sum(), null_deviance),
        _compute_explained_share(residuals @ residuals, deviations @ deviations),
        _compute_explained_share(residuals.var() * (frame.n - 1), deviations.var() * residual_df),
    )


def _compute_explained_share(residual: float, total: float) -> float:
    return float(1 - residual / total) if total > 0 else np.nan


def _compute_null_deviance(estimate: Estimate) -> float:
    """The deviance of the offset and any intercept. It reuses the fit's compiled deviance."""
    frame = estimate.builder.table
    offset = np.zeros(frame.n) if frame.offset is None else frame.offset

    def compute_deviance(intercept: float) -> float:
        return float(estimate.compute_deviances(offset + intercept).sum())

    if not estimate.builder.encoder.has_intercept:
        return compute_deviance(0.0)
    if estimate.family.has_additive_errors:
        return compute_deviance(np.average(frame.y - offset, weights=frame.weights))
    eta = estimate.eta - offset
    start = np.average(eta, weights=estimate.innovation_weights)
    # The standard error is arbitrarily large under separation.
    se = min(np.sqrt(estimate.covariance[0, 0]), 1 + abs(start))
    return _minimize_scalar(compute_deviance, start, DIFFERENCE_STEP * se)


def _minimize_scalar(function: Callable[[float], float], x: float, width: float) -> float:
    """The minimum by damped Newton steps on central differences of half-width `width`."""
    value = function(x)
    for _ in range(MAX_NEWTON_STEPS):
        below, above = function(x - width), function(x + width)
        curvature = abs(above + below - 2 * value) + TOLERANCE * abs(above - below) + 1e-300
        if not (above - below) ** 2 / (8 * curvature) > TOLERANCE * abs(value):
            break
        step = width * (below - above) / (2 * curvature)
        candidates = (x + step / 2**i for i in range(MAX_HALVINGS))
        x, value = next(((c, v) for c in candidates if (v := function(c)) < value), (x, value))
    return value
