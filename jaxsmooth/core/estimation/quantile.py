"""The solver for a quantile: a pilot location-scale fit calibrates a smoothed pinball loss.

As in qgam, the loss times a learning rate stands for minus a log-likelihood, and Laplace's
approximation selects λ. The rate is the sandwich ratio of the pilot's standardized residuals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special, stats

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.generalized import GeneralizedSolver
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.estimation.search_space import FixedParameters, SelectedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, Solver, WorkingSolution
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.families.order_statistics import clip_outliers, compute_order_statistics
from jaxsmooth.core.families.quantile import Calibration, SmoothedPinball
from jaxsmooth.core.families.registry import FAMILIES
from jaxsmooth.core.model.working_model import WorkingModel

PILOT_STAGES = np.array([False, True, False, True])  # whether each fits the scale or the location
MAX_PILOT_RESIDUAL = 6.0  # in scales; larger residuals are clipped in the second round
LOG_RESIDUAL_OFFSET = 0.25  # in scales; added to |residual|, so that its logarithm is bounded
RESOLUTION = 1e-13  # of a residual, relative to the response's size
# The asymptotic variance is too small where the tail has few rows for each degree of freedom.
# The correction's factor is empirical, from the simulations of bench/families.py.
SMALL_SAMPLE_FACTOR = 5.0
MIN_LOCAL_DEVIATION = 0.05  # in scales, for tied responses


class QuantileSolver(GeneralizedSolver):
    """Its family is a `Quantile` before `calibrate`, and a `SmoothedPinball` after it."""

    def calibrate(self, fit: Callable[..., WorkingSolution], inputs: SearchInputs) -> Solver:
        model, rows = replace(self.model, offset=None), self.rows.fill_absent_responses()
        rows = rows._replace(y=rows.y - add_offset(self.model, jnp.zeros(())))
        pilot_inputs = SearchInputs(FixedParameters(is_padding=inputs.fixed.is_padding))
        fit = partial(fit, FAMILIES["gaussian"], model, inputs=pilot_inputs)
        pilot = _fit_pilot(partial(fit, options=SearchOptions("reml")), model, rows)
        quantile = self.family.parameters["quantile"]
        center, calibration = _calibrate_loss(quantile, rows.counts, pilot)
        residuals = (rows.y - pilot.location) / pilot.scales
        return self._with_loss(calibration, pilot.coefs, residuals - center)

    def optimize(self, inputs: SearchInputs) -> WorkingSolution:
        return self._record_calibration(super().optimize(inputs))

    def rebuild_solution(
        self, context: Any, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution:
        solution = super().rebuild_solution(context, selected, dispersion, status)
        return self._record_calibration(solution)

    def linearize(self, solution: WorkingSolution) -> Observations:
        assert solution.pilot_coefs is not None
        solver = self._with_loss(Calibration(*solution.shape), solution.pilot_coefs)
        return GeneralizedSolver.linearize(solver, solution)

    def _with_loss(
        self, calibration: Calibration, coefs: Coefficients, initial_residuals: Array | float = 0.0
    ) -> "QuantileSolver":
        """`initial_residuals` are standardized."""
        scales = _compute_scales(self.model, self.rows, calibration.unit, coefs)
        family = SmoothedPinball(
            None,
            "identity",
            None,
            "quantile",
            calibration,
            scales,
            coefs,
            scales * initial_residuals,
        )
        return replace(self, family=family, rows=self.rows._replace(weights=jnp.ones_like(scales)))

    def _record_calibration(self, solution: WorkingSolution) -> WorkingSolution:
        assert isinstance(family := self.family, SmoothedPinball)
        return solution._replace(
            shape=jnp.stack(family.calibration), pilot_coefs=family.pilot_coefs
        )


class _Pilot(NamedTuple):
    location: Array  # (n,)
    edf: Array  # of the location
    scales: Array  # (n,): `_compute_scales` of the next two
    unit: Array
    coefs: Coefficients
    held_out_residuals: Array  # (n,), standardized; approximately those of leave-one-out fits


def _compute_scales(
    model: WorkingModel, rows: Observations, unit: Array, coefs: Coefficients
) -> Array:
    return unit * jnp.exp(jnp.clip(model.design.matvec(coefs), -30, 30)) / jnp.sqrt(rows.weights)


def _fit_pilot(
    fit: Callable[[Observations], WorkingSolution], model: WorkingModel, rows: Observations
) -> _Pilot:
    """Alternate Gaussian fits of the clipped response and of the log absolute residuals."""
    (y, weights, counts), n = rows, jnp.sum(rows.counts)
    clipped_y = clip_outliers(y, counts)
    resolution = RESOLUTION * lax.stop_gradient(counts @ jnp.abs(clipped_y) / n) + 1e-30
    relative_scales = jnp.sqrt(rows.total_weights.sum() / n / weights)

    def run_stage(pilot: _Pilot, stage: tuple) -> tuple[_Pilot, None]:
        (fits_scale, is_first_round), residuals = stage, y - pilot.location
        limit = MAX_PILOT_RESIDUAL * pilot.scales
        clipped = pilot.location + jnp.clip(residuals, -limit, limit)
        clipped = jnp.where(is_first_round, clipped_y, clipped)
        sizes = jnp.sqrt(weights * ((clipped - pilot.location) ** 2 + resolution**2))
        unit = (counts @ jnp.sqrt(sizes) / n) ** 2  # a typical size, even under heavy tails
        previous = jnp.where(is_first_round, unit, jnp.sqrt(weights) * pilot.scales)
        log_sizes = jnp.log((sizes + LOG_RESIDUAL_OFFSET * previous) / unit)
        precisions = jnp.where(is_first_round, relative_scales, pilot.scales / pilot.unit) ** -2
        response = jnp.where(fits_scale, log_sizes, clipped)
        solution = fit(Observations(response, jnp.where(fits_scale, 1, precisions), counts))
        coefs = solution.coefs
        scales = _compute_scales(model, rows, unit, coefs)
        # Every row is given the mean leverage, edf/n, in both fits.
        odds = [edf / jnp.maximum(n - edf, n / 2) for edf in (pilot.edf, solution.edf)]
        held_out_scales = scales * jnp.exp(-odds[1] * (log_sizes - model.design.matvec(coefs)))
        held_out = residuals * (1 + odds[0]) / held_out_scales
        with_scale = _Pilot(pilot.location, pilot.edf, scales, unit, coefs, held_out)
        with_location = pilot._replace(location=model.design.matvec(coefs), edf=solution.edf)
        return jax.tree.map(partial(jnp.where, fits_scale), with_scale, with_location), None

    ones, one = jnp.ones(len(y)), jnp.ones(())
    zero_coefs = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.design.rmatvec, ones))
    stages = PILOT_STAGES, np.arange(len(PILOT_STAGES)) < 2
    return lax.scan(run_stage, _Pilot(ones, one, ones, one, zero_coefs, ones), stages)[0]


def _calibrate_loss(quantile: Array, counts: Array, pilot: _Pilot) -> tuple[Array, Calibration]:
    """The `quantile` of the pilot's residuals, and the loss whose minimum is there."""
    residuals, n, deviate = pilot.held_out_residuals, jnp.sum(counts), special.ndtri(quantile)
    # Bofinger's window, within which the residuals' quantiles are compared with normal ones.
    window = (4.5 * stats.norm.pdf(deviate) ** 4 / (2 * deviate**2 + 1) ** 2 / n) ** 0.2
    window = jnp.minimum(window, 0.9 * jnp.minimum(quantile, 1 - quantile))
    probabilities = quantile + window * jnp.arange(-1.0, 2.0)
    lower, center, upper = compute_order_statistics(residuals, counts, probabilities)
    deviation = (upper - lower) / jnp.diff(special.ndtri(probabilities[::2]))[0]
    deviation = jnp.maximum(deviation, MIN_LOCAL_DEVIATION)
    bandwidth = deviation * (jnp.maximum(pilot.edf, 1) / n) ** (1 / 3)

    is_below = lax.logistic((center - residuals) / bandwidth)
    probability = counts @ is_below / n
    density = counts @ (is_below * (1 - is_below)) / (n * bandwidth)
    variance = counts @ (is_below - probability) ** 2 / n + 1e-6  # positive in an exact fit
    edf_per_tail_row = pilot.edf / (n * quantile * (1 - quantile))
    information = density / (1 + SMALL_SAMPLE_FACTOR * edf_per_tail_row)
    return center, Calibration(
        pilot.unit, bandwidth, probability, density, density / variance, information
    )
