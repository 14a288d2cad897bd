"""The peers in Python. Each imports its package lazily; conversion to arrays is not timed."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bench.job import CHECKED_ROWS, Job, Timing, measure_min_time


def time_gamrs(job: Job) -> Timing:
    return time_fits(
        job,
        _make_gamrs_fitter(job),
        lambda model: model.predict(to_arrays(job, job.check_data)[0]),
    )


def time_pygam(job: Job) -> Timing:
    """P-splines, with λ from pyGAM's default grid by GCV."""
    from pygam import LinearGAM

    return time_fits(
        job,
        lambda x, y: LinearGAM(n_splines=job.k).gridsearch(x, y, progress=False),
        lambda model: model.predict(to_arrays(job, job.check_data)[0]),
    )


def time_statsmodels_gam(job: Job) -> Timing:
    """Cubic B-splines, with λ by GCV."""
    from statsmodels.gam.api import BSplines, GLMGam

    def fit(x: np.ndarray, y: np.ndarray) -> Any:
        basis, constant = BSplines(x, df=[job.k], degree=[3]), np.ones((len(y), 1))
        model = GLMGam(y, constant, smoother=basis, alpha=[1.0])
        model.fit()  # select_penweight needs the scale of an earlier fit
        alpha = model.select_penweight("gcv", method="nm", disp=False)[0]
        return GLMGam(y, constant, smoother=basis, alpha=alpha).fit()

    return time_fits(job, fit, lambda result: result.fittedvalues[:CHECKED_ROWS])


def time_gamfit_gradient(job: Job) -> Timing:
    """The fit and its gradient as in `ours.time_core_gradient`, with a prebuilt basis."""
    from gamfit.reml import gaussian_reml_fit, gaussian_reml_fit_backward

    from bench.plain_numpy import build_natural_spline

    design, penalty = build_natural_spline(job)

    def compute_gradient(_: np.ndarray, y: np.ndarray) -> np.ndarray:
        arguments = design, y[:, None], penalty
        state = gaussian_reml_fit(*arguments)
        cotangents = gaussian_reml_fit_backward(
            *arguments, grad_fitted=state["fitted"], forward_state=state
        )
        return cotangents["grad_y"]

    return time_fits(job, compute_gradient, lambda result: result[:CHECKED_ROWS, 0])


def time_mixedlm_rs(job: Job) -> Timing:
    from mixedlm_rs import MixedLM

    design = _build_mixed_design(job)
    if job.scheme is None:
        return time_fits(job, lambda _, y: MixedLM(y, **design).fit(), _get_mixed_fitted)
    prepared = MixedLM(job.data["y"].to_numpy(), **design)
    return time_fits(job, lambda _, y: prepared.with_endog(y).fit(), _get_mixed_fitted)


def time_statsmodels_mixed(job: Job) -> Timing:
    from statsmodels.regression.mixed_linear_model import MixedLM

    warnings.simplefilter("ignore")  # it reports each change of optimizer, on every pass
    design = _build_mixed_design(job)
    return time_fits(job, lambda _, y: MixedLM(y, **design).fit(), _get_mixed_fitted)


def _make_gamrs_fitter(job: Job) -> Callable[[np.ndarray, np.ndarray], Any]:
    from gamrs import Gam

    return lambda x, y: Gam(k_default=job.k, method="REML", family=job.family).fit(x, y)


def _build_mixed_design(job: Job) -> dict[str, Any]:
    fixed = np.column_stack([np.ones(len(job.data)), job.data["x"]])
    random = fixed if "(x | g)" in job.formula else None
    return {"exog": fixed, "groups": job.data["g"].to_numpy(), "exog_re": random}


def _get_mixed_fitted(result: Any) -> np.ndarray:
    return np.asarray(result.fittedvalues)[:CHECKED_ROWS]


def to_arrays(job: Job, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return np.array(frame[job.predictors], float, order="C"), np.array(frame["y"], float)


def time_fits(
    job: Job, fit: Callable[[np.ndarray, np.ndarray], Any], get_outputs: Callable[[Any], np.ndarray]
) -> Timing:
    samples = [to_arrays(job, sample) for sample in job.samples]
    outputs = [get_outputs(fit(*sample)) for sample in samples]
    seconds = measure_min_time(lambda: [fit(*sample) for sample in samples])
    return Timing(seconds / len(samples), outputs)
