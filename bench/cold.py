"""jaxsmooth's side of rows N, O and P, which time the first calls in a new process.

jaxsmooth is imported inside the functions, because row O times that import.
"""

import importlib
import math
import time

import numpy as np

from bench.job import CHECKED_REPLICATES, Job, Timing, time_call


def run_script(job: Job) -> Timing:
    """Fit and summarize each of `job.models`. The caller times the whole process."""
    import jaxsmooth as js

    fitted_values = []
    for model in job.models:
        fit = js.fit(model.formula, job.data.head(model.row_count), family=model.family)
        str(fit.summary())
        fitted_values.append(fit.fitted)
    return Timing(math.nan, [np.concatenate(fitted_values)])


def time_first_bootstrap(job: Job) -> Timing:
    """The time to import jaxsmooth, fit, resample and compute an interval."""
    importlib.import_module("jax")

    def run_bootstrap():
        import jaxsmooth as js

        fit = js.fit(job.formula, job.data)
        boot = fit.bootstrap(job.replicates, scheme=job.scheme, progress=False)
        boot.interval(job.check_data)
        return boot

    seconds, boot = time_call(run_bootstrap)
    samples = tuple(boot.sample(i) for i in range(CHECKED_REPLICATES))
    return Timing(seconds, boot.predict(job.check_data)[:CHECKED_REPLICATES], samples=samples)


def time_compilation(job: Job) -> Timing:
    """The CPU time of the first fit minus that of a second, summed over threads."""
    import jaxsmooth as js

    cpu_seconds = []
    for _ in range(2):
        start = time.process_time()
        fit = js.fit(job.formula, job.data)
        cpu_seconds.append(time.process_time() - start)
    if fit.status not in ("converged", "boundary"):
        raise RuntimeError(f"the fit of {job.formula!r} has status {fit.status!r}")
    return Timing(cpu_seconds[0] - cpu_seconds[1])
