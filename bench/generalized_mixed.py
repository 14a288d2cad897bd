"""Rows R and S: binary mixed models by the Laplace approximation, against the package glmm."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bench.job import CHECKED_ROWS, Job, Timing, measure_min_time
from bench.row_types import Peer, Row

GLMM = Peer("glmm", "generalized_mixed:time_glmm")
ONE_FACTOR, NESTED = "y ~ x + (1 | g)", "y ~ x + (1 | g) + (1 | h)"
OPTIONS = {"family": "binomial", "method": "ml"}


def generate_binary(group_count: int, parent_count: int = 0, group_size: int = 10) -> pd.DataFrame:
    """Groups `g` with a standard deviation of 1, within parents `h` with one of 0.7."""
    rng, n = np.random.default_rng(0), group_count * group_size
    x, g = rng.normal(size=n), rng.permutation(n) % group_count
    frame = pd.DataFrame({"x": x, "g": g})
    eta = -0.3 + x + rng.normal(size=group_count)[g]
    if parent_count:
        frame["h"] = g % parent_count
        eta += rng.normal(0, 0.7, parent_count)[frame["h"]]
    return frame.assign(y=1.0 * (rng.logistic(size=n) < eta))


def time_glmm(job: Job) -> Timing:
    """A bootstrap's refits start from the original fit. Conversion to arrays is not timed."""
    import glmm

    def to_columns(frame: pd.DataFrame) -> dict[str, Any]:
        factors = {name: pd.Categorical(frame[name]) for name in ("g", "h") if name in frame}
        return {"x": frame["x"].to_numpy(), "y": frame["y"].to_numpy(float)} | factors

    fit = partial(glmm.fit, formula=job.formula, family=job.family)
    if job.scheme is not None:
        original = fit(to_columns(job.data))
        fit = partial(fit, warm_start={"beta": original.beta, "theta": np.sqrt(original.tau2)})
    samples = [to_columns(sample) for sample in job.samples]
    outputs = [np.asarray(fit(sample).fitted)[:CHECKED_ROWS] for sample in samples]
    seconds = measure_min_time(lambda: [fit(sample) for sample in samples])
    return Timing(seconds / len(samples), outputs)


ROWS = (
    Row(
        "R-one",
        "one binary fit; n = 20,000, 2,000 groups",
        "ours:time_fit",
        ONE_FACTOR,
        partial(generate_binary, 2000),
        (GLMM,),
        OPTIONS,
        speedup=2,
    ),
    Row(
        "R-nested",
        "the same, with the groups nested in 500",
        "ours:time_fit",
        NESTED,
        partial(generate_binary, 2000, 500),
        (GLMM,),
        OPTIONS,
        speedup=2,
    ),
    Row(
        "S",
        "5,000 parametric resamples of a binary fit; 40 groups of 10",
        "ours:time_bootstrap",
        ONE_FACTOR,
        partial(generate_binary, 40),
        (GLMM,),
        OPTIONS | {"scheme": "parametric", "replicates": 5000},
        speedup=5,
    ),
)
