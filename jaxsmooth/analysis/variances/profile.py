"""Profile-likelihood intervals for variance components.

A component's interval is its range over the variance parameters whose log-likelihood is within
χ²₁/2 of the maximum. Each limit is then one constrained optimization, with no inner loop.
"""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from jaxsmooth.analysis.variances.variance_likelihood import VarianceLikelihood
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.fitting.estimate import Estimate

# In `VarianceLikelihood` coordinates: a limit this far from the estimate is infinite.
MAX_COORDINATE_DISTANCE = 12.0
ZERO_TOLERANCE = 1e-3  # a lower limit below this times the smallest detectable value is 0


def build_component_table(estimate: Estimate, level: float | None) -> pd.DataFrame:
    components, values = estimate.components, estimate.component_values
    table = components.build_frame(estimate=values, variance=components.compute_covariances(values))
    if level is None:
        return table
    check_level(level)
    limits = np.empty((0, 2))
    if len(values):
        method = "ml" if estimate.settings.method == "ml" else "reml"
        likelihood = VarianceLikelihood(estimate.refit_by_likelihood(method))
        limits = _compute_profile_intervals(likelihood, level)
    if np.isnan(limits).any():
        warnings.warn(
            "The profile likelihood optimization did not converge for the limits that are NaN. "
            "fit.bootstrap().variance_components() is an alternative.",
            RuntimeWarning,
            stacklevel=3,
        )
    return table.assign(lower=limits[:, 0], upper=limits[:, 1])


class ConfidenceRegion:
    """The likelihood-ratio confidence region, in coordinates u in which it is nearly spherical."""

    def __init__(self, likelihood: VarianceLikelihood, level: float) -> None:
        from scipy.optimize import minimize
        from scipy.special import ndtri

        self.likelihood, self.radius = likelihood, ndtri((1 + level) / 2)
        self.axes = likelihood.compute_principal_axes(np.ones(len(likelihood.center), bool), 1.0)
        self._evaluate_cached = lru_cache(1)(self._evaluate)
        optimum = minimize(
            lambda u: self._evaluate_cached(*u), np.zeros(len(self.axes)), jac=True, tol=1e-4
        )
        self.min_value, self.optimum = optimum.fun, self.to_coordinates(optimum.x)

    def to_coordinates(self, u: np.ndarray) -> np.ndarray:
        return self.likelihood.center + (self.axes @ u).clip(
            -2 * MAX_COORDINATE_DISTANCE, 2 * MAX_COORDINATE_DISTANCE
        )

    def _evaluate(self, *u: float) -> tuple[float, np.ndarray]:
        value, gradient = self.likelihood(self.to_coordinates(np.array(u)))
        return (float(value), gradient @ self.axes) if np.isfinite(value) else (1e30, np.array(u))

    def compute_constraint_slack(self, u: np.ndarray) -> float:
        return self.min_value + self.radius**2 / 2 - self._evaluate_cached(*u)[0]

    def find_minimizer(self, function: Callable[[np.ndarray], float]) -> np.ndarray | None:
        """Return the coordinates that minimize `function` in the region, or None on failure."""
        from scipy.optimize import approx_fprime, minimize

        def evaluate_objective(u: np.ndarray) -> float:
            return function(self.to_coordinates(u))

        # A variance of 0 is a stationary point of every objective, so differentiate near it.
        probe = np.linalg.solve(self.axes, np.linalg.norm(self.axes, axis=1)) / 100
        gradient = approx_fprime(probe, evaluate_objective, 1e-6)
        start = probe - self.radius * gradient / (np.linalg.norm(gradient) + 1e-300)
        objective_scale = max(
            np.linalg.norm(gradient),
            abs(evaluate_objective(start) - evaluate_objective(probe)) / self.radius,
            1e-8,
        )
        constraint = {
            "type": "ineq",
            "fun": self.compute_constraint_slack,
            "jac": lambda u: -self._evaluate_cached(*u)[1],
        }
        for start_fraction in (1, 0.3):
            result = minimize(
                lambda u: evaluate_objective(u) / objective_scale,
                start_fraction * start,
                method="SLSQP",
                constraints=constraint,
                options={"ftol": 1e-9 + 1e-13 * abs(self.min_value), "maxiter": 200},
            )
            if result.success and self.compute_constraint_slack(result.x) > -1e-3:
                return self.to_coordinates(result.x)
        return None


def _compute_profile_intervals(likelihood: VarianceLikelihood, level: float) -> np.ndarray:
    components, region = likelihood.estimate.components, ConfidenceRegion(likelihood, level)
    # Huber and gamma fits report a scale that differs from the likelihood's maximizer.
    reported_scale = float(likelihood.estimate.solution.scale)
    scale_ratio = reported_scale / likelihood.compute_scale(region.optimum)

    def compute_values(x: np.ndarray, scale: float) -> np.ndarray:
        entries, residual = (
            likelihood.compute_factor_entries(x),
            likelihood.coordinates.get_residual(x),
        )
        return components.compute_values(entries, np.sqrt(scale), residual)

    min_detectable = compute_values(np.ones(len(likelihood.center)), reported_scale)
    limits = np.full((len(min_detectable), 2), np.nan)

    def compute_component(i: int, x: np.ndarray) -> float:
        return compute_values(x, scale_ratio * likelihood.compute_scale(x))[i]

    def compute_objective(i: int, sign: int, x: np.ndarray) -> float:
        if components.labels[i][2] == "sd":
            return sign * np.log1p((compute_component(i, x) / min_detectable[i]) ** 2)
        return sign * compute_component(i, x)

    for i, pair in enumerate(components.pairs):
        if pair and not limits[pair, 0].all():  # unidentified if either variance may be 0
            limits[i] = -1, 1
            continue
        for side, sign in enumerate([1, -1]):
            if (x := region.find_minimizer(partial(compute_objective, i, sign))) is not None:
                limits[i, side] = compute_component(i, x)
        if not pair and limits[i, 0] < ZERO_TOLERANCE * min_detectable[i]:
            limits[i, 0] = 0
        max_limit = np.exp(MAX_COORDINATE_DISTANCE) * (
            compute_component(i, likelihood.center) + min_detectable[i]
        )
        if not pair and limits[i, 1] > max_limit:
            limits[i, 1] = np.inf
    return limits
