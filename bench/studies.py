"""jaxsmooth's side of rows U and X: many responses with p-values, and a power study.

jaxsmooth is imported inside the functions, because the power study times that import.
"""

import importlib

import numpy as np
import pandas as pd

from bench.job import CHECKED_REPLICATES, Job, Timing, measure_min_time, time_call

PEER_DATA_SETS = 40  # the sample of the power study that the peer fits
POWER_PARAMETERS = {"coef": np.array([250.0, 3.0]), "sd": np.array([25.0, 6.0]), "sigma": 25.0}


def time_many_responses(job: Job) -> Timing:
    """From a DataFrame of responses to the DataFrames of coefficients, errors and p-values."""
    import jaxsmooth as js

    noise = np.random.default_rng(1).normal(0, 0.3, (len(job.data), job.replicates))
    responses = pd.DataFrame(np.sin(2 * np.pi * job.data[["x"]].to_numpy()) + noise)
    formula = "~" + job.formula.partition("~")[2]

    def fit_responses():
        fits = js.fit_many(formula, job.data, responses=responses, progress=False)
        return fits, fits.coef, fits.se, fits.p_value

    first_seconds, (fits, *_, p_values) = time_call(fit_responses)
    if p_values.isna().any(axis=None):
        raise RuntimeError(f"{fits!r} has missing p-values")
    seconds = measure_min_time(fit_responses)
    samples = tuple(job.data.assign(y=responses[i]) for i in range(CHECKED_REPLICATES))
    outputs = fits.predict(job.check_data).to_numpy()[:CHECKED_REPLICATES]
    return Timing(seconds / job.replicates, outputs, max(first_seconds - seconds, 0), samples)


def time_power_study(job: Job) -> Timing:
    """The time to import jaxsmooth, simulate, fit and test each data set, and compute the power."""
    jax = importlib.import_module("jax")

    def run_study():
        import jaxsmooth as js

        spec = js.specify(job.formula, job.data)

        def trial(key):
            result = spec.solve({"y": spec.simulate(key, **POWER_PARAMETERS)})
            return {"p_value": result.test_terms()["x"], "status": result.status}

        study = js.simulate(trial, job.replicates, progress=False)
        study.performance()
        return js, spec, study

    seconds, (js, spec, study) = time_call(run_study)
    with jax.enable_x64(True):
        keys = (js.batch.replicate_key(jax.random.key(0), i) for i in range(PEER_DATA_SETS))
        responses = [np.asarray(spec.simulate(key, **POWER_PARAMETERS)) for key in keys]
    outputs = study.frame["p_value"].to_numpy()[:PEER_DATA_SETS]
    return Timing(seconds, outputs, samples=tuple(job.data.assign(y=y) for y in responses))
