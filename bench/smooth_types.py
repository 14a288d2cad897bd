"""Row V's thin plate fit, and a bootstrap of each type of smooth against its fastest peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jaxsmooth as js
from bench.job import Job, Timing
from bench.ours import time_resampling
from bench.peers import time_fits, to_arrays
from bench.row_types import Peer, Row

GAM = Peer("gam", "R:gam")
BOOTSTRAP = {"scheme": "wild", "replicates": 20_000}


def generate_surface(n: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x1, x2 = rng.uniform(size=(2, n))
    mean = np.sin(6 * x1) * np.cos(5 * x2) + np.sin(5 * x1) + x2**2
    return pd.DataFrame({"x1": x1, "x2": x2, "y": mean + 0.3 * rng.normal(size=n)})


def time_selection_bootstrap(job: Job) -> Timing:
    fit = js.fit(job.formula, job.data, select=True)
    return time_resampling(job, fit, lambda boot: boot.predict(job.check_data))


def time_gamrs_thin_plate(job: Job) -> Timing:
    return _time_gamrs(job, lambda gamrs: [gamrs.TpsTerm((0, 1), job.k)])


def time_gamrs_interaction(job: Job) -> Timing:
    return _time_gamrs(
        job, lambda gamrs: [*_build_main_effects(job, gamrs), gamrs.TiTerm((0, 1), (job.k, job.k))]
    )


def time_gamrs_selection(job: Job) -> Timing:
    return _time_gamrs(job, partial(_build_main_effects, job), select=True)


def time_statsmodels_splines(job: Job) -> Timing:
    """Least squares on patsy's columns, which are built once and not timed."""
    from patsy import dmatrix
    from statsmodels.regression.linear_model import OLS

    design = np.asarray(dmatrix(job.formula.partition("~")[2], job.data))
    return time_fits(
        job, lambda _, y: OLS(y, design).fit(), lambda fit: fit.fittedvalues[: len(job.check_data)]
    )


def _build_main_effects(job: Job, gamrs: Any) -> list[Any]:
    return [gamrs.CrTerm(column, job.k) for column in range(len(job.predictors))]


def _time_gamrs(job: Job, build_terms: Callable[[Any], list[Any]], **options: Any) -> Timing:
    import gamrs

    return time_fits(
        job,
        lambda x, y: gamrs.Gam(terms=build_terms(gamrs), method="REML", **options).fit(x, y),
        lambda model: model.predict(to_arrays(job, job.check_data)[0]),
    )


# gamrs's thin plate spline is another basis, with about twice the error on these data.
GAMRS_THIN_PLATE = Peer("gamrs", "smooth_types:time_gamrs_thin_plate", same_model=False)

ROWS = (
    Row(
        "V-thin-plate",
        "one thin plate fit of two variables; n = 5,000, k = 50",
        "ours:time_fit",
        'y ~ s(x1, x2, bs="tp", k=50)',
        partial(generate_surface, 5000),
        (GAMRS_THIN_PLATE, GAM),
        speedup=2,
        tolerance=0.1,  # gam's knots are a random subsample
    ),
    Row(
        "Y-thin-plate",
        "20,000 wild resamples of a thin plate fit; n = 500, k = 30",
        "ours:time_bootstrap",
        'y ~ s(x1, x2, bs="tp", k=30)',
        partial(generate_surface, 500),
        (GAMRS_THIN_PLATE, GAM),
        BOOTSTRAP,
        speedup=10,
    ),
    Row(
        "Y-interaction",
        "the same, for two smooths and ti(), each with k = 5",
        "ours:time_bootstrap",
        "y ~ s(x1, k=5) + s(x2, k=5) + ti(x1, x2, k=5)",
        partial(generate_surface, 500),
        (Peer("gamrs", "smooth_types:time_gamrs_interaction", same_model=False), GAM),
        BOOTSTRAP,
        speedup=10,
    ),
    Row(
        "Y-selection",
        "the same, for two smooths with k = 10 and select=True",
        "smooth_types:time_selection_bootstrap",
        "y ~ s(x1, k=10) + s(x2, k=10)",
        partial(generate_surface, 500),
        (Peer("gamrs", "smooth_types:time_gamrs_selection"),),
        BOOTSTRAP,
        speedup=10,
    ),
    Row(
        "Y-unpenalized",
        "the same, for two bs() terms with df = 8",
        "ours:time_bootstrap",
        "y ~ bs(x1, df=8) + bs(x2, df=8)",
        partial(generate_surface, 500),
        (Peer("statsmodels", "smooth_types:time_statsmodels_splines"),),
        BOOTSTRAP,
        speedup=10,
    ),
)
