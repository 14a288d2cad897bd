"""Degrees of freedom and a bias correction for the bootstrap variance of each linear quantity."""

from typing import NamedTuple

import numpy as np

from jaxsmooth.analysis import sandwich
from jaxsmooth.fitting.protocols import Replication
from jaxsmooth.resampling.plan import FROM_RESIDUALS, ResamplingPlan

# The bias of a mean of two rows. Resampling a row of higher leverage is far from linear, and
# already overstates the variance.
MAX_ROW_COUNT_FACTOR = 2.0


class VarianceCorrection(NamedTuple):
    """factor·(the replicates' variance) + missing_variance is unbiased under the fitted model."""

    df: np.ndarray
    factor: np.ndarray
    missing_variance: np.ndarray  # from units that are fitted exactly, and so have no residual


def compute_variance_correction(
    model: Replication, plan: ResamplingPlan, targets: np.ndarray
) -> VarianceCorrection:
    """The correction for each row of `targets` (m, p) times the parameters."""
    max_df, ones = get_max_df(model, plan), np.ones(len(targets))
    if plan.name in ("parametric", "residual"):
        df = max_df if model.satterthwaite_df is None else model.satterthwaite_df(targets)
        return VarianceCorrection(df * ones, ones, 0 * ones)

    fit, clusters = model.linearization(), plan.get_independent_units(model.table.n)
    if clusters is None:
        moments = sandwich.compute_row_moments(fit, targets)
    else:
        corrects_leverage = plan.name in FROM_RESIDUALS and not model.dependent_units
        moments = sandwich.compute_cluster_moments(fit, targets, clusters, corrects_leverage)

    has_residuals = moments.mean > sandwich.MIN_RESIDUAL_FRACTION * np.abs(moments.variance)
    resampled_variance = moments.mean if clusters is None else moments.variance * has_residuals
    missing_variance = (moments.variance - resampled_variance).clip(0)

    def compute_factor(mean: np.ndarray) -> np.ndarray:
        return np.divide(resampled_variance, mean, out=ones.copy(), where=has_residuals)

    factor = compute_factor(moments.mean)
    # The posterior variance includes the smoothing bias term, which no single residual affects.
    posterior_variance = moments.variance
    if model.bias_covariance is not None:
        posterior_variance = np.sum((targets @ fit.root) ** 2, axis=1)
    square_trace = factor**2 * moments.square_trace + missing_variance**2 / max_df
    df = np.divide(posterior_variance**2, square_trace, out=max_df * ones, where=square_trace > 0)
    if plan.name in ("bayesian", "stratified"):  # pairs' random design inflates the variance itself
        factor = np.minimum(compute_factor(moments.uncorrected_mean), MAX_ROW_COUNT_FACTOR)
    return VarianceCorrection(
        df.clip(1, max_df), factor, missing_variance * model.estimate["sigma"] ** 2
    )


def get_max_df(model: Replication, plan: ResamplingPlan) -> float:
    """Return the residual degrees of freedom, or the number of clusters minus 1."""
    if plan.clusters is not None:
        return float(plan.clusters.max())
    model_df = len(model.estimate["unshrunk"]) if model.has_unshrunk else model.estimate["edf"]
    return max(float(model.table.n - model_df), 1.0)
