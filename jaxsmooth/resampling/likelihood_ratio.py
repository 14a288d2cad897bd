"""Likelihood-ratio tests of nested models, calibrated by a distribution or by simulation."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.analysis.nested import likelihoods, nesting
from jaxsmooth.batch.random import make_key_data
from jaxsmooth.batch.sizes import check_count
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.resampling.variance_test import (
    compute_simulated_p_value,
    compute_statistic,
    simulate_logliks,
)


def build_likelihood_ratio_table(
    estimates: list[Estimate], simulations: int | None, seed: int, **options: Any
) -> pd.DataFrame:
    """One row per model, from the smallest, with its test against the one before."""
    count = None if simulations is None else check_count("simulations", simulations)
    if count is None and options:
        raise TypeError(f"{list(options)} are not arguments of anova without simulations=")
    for estimate in estimates:
        nesting.check_testable(estimate)
    estimates = sorted(estimates, key=likelihoods.count_parameters)
    for small, large in pairwise(estimates):
        nesting.check_nested(small, large)
    refits, labels = likelihoods.refit_for_test(estimates), map(nesting.describe_model, estimates)
    for refit in refits:
        if refit.solution.status == Status.NOT_CONVERGED:
            raise ValueError(
                f"The {refit.settings.method} fit of {nesting.describe_model(refit)!r} did not "
                "converge, so its likelihood cannot be tested"
            )
    shifts = np.array([likelihoods.compute_loglik_shift(refit) for refit in refits])
    logliks = np.array([refit.solution.loglik for refit in refits]) + shifts - shifts[0]
    statistics, p_values = compute_statistic(logliks[1:], logliks[:-1]), []
    for (small, large), statistic, shift in zip(
        pairwise(refits), statistics, np.diff(shifts), strict=True
    ):
        if count is None:
            p_values.append(likelihoods.compute_p_value(small, large, statistic))
        else:
            candidates = [(each.settings.estimator, each.model) for each in (large, small)]
            full, null = simulate_logliks(small, candidates, count, make_key_data(seed), **options)
            simulated = compute_statistic(full + shift, null)
            p_values.append(compute_simulated_p_value(statistic, simulated))
    parameter_counts = [likelihoods.count_parameters(refit) for refit in refits]
    columns = {
        "parameter_count": parameter_counts,
        "loglik": logliks,
        "method": refits[0].settings.method,
        "df": [np.nan, *np.diff(parameter_counts)],
        "statistic": [np.nan, *statistics],
        "p_value": [np.nan, *p_values],
    }
    return pd.DataFrame(columns, pd.Index(list(labels), name="fit"))
