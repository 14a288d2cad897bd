"""jaxsmooth's side of each row: the public call, from data to NumPy, at default tolerances."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsmooth as js
from bench.job import CHECKED_REPLICATES, CHECKED_ROWS, Job, Timing, measure_min_time, time_call
from jaxsmooth import core


def time_fit(job: Job) -> Timing:
    seconds, compile_seconds, result = _time_warm_call(lambda: _fit_model(job))
    return Timing(seconds, [result.predict(job.check_data)], compile_seconds)


def time_bootstrap(job: Job) -> Timing:
    return time_resampling(job, _fit_model(job), lambda boot: boot.predict(job.check_data))


def time_robust_ridge(job: Job) -> Timing:
    """The outputs are centered linear predictors, because the peer verifies only the slopes."""
    centered = (job.check_data - job.check_data.mean())[job.predictors].to_numpy()
    ridge = js.ridge(job.formula, job.data, estimator="silvapulle")
    return time_resampling(
        job, ridge, lambda boot: boot.coef[job.predictors].to_numpy() @ centered.T
    )


def time_core_smooth(job: Job) -> Timing:
    return _time_jitted(job, lambda x, y, knots: core.smooth(x, y, knots).fitted)


def time_core_gradient(job: Job) -> Timing:
    """The gradient in y of half the fitted values' sum of squares."""

    def compute_loss(x: jax.Array, y: jax.Array, knots: jax.Array) -> jax.Array:
        return (core.smooth(x, y, knots).fitted ** 2).sum() / 2

    return _time_jitted(job, jax.grad(compute_loss, argnums=1))


def get_gpu_name() -> str | None:
    device = jax.devices()[0]
    return device.device_kind if device.platform == "gpu" else None


def _fit_model(job: Job) -> Any:
    return js.fit(job.formula, job.data, family=job.family, method=job.method)


def _time_warm_call(call: Callable[[], Any]) -> tuple[float, float, Any]:
    """The warm time, the first call's excess over it, and the result."""
    first_seconds, result = time_call(call)
    seconds = measure_min_time(call)
    return seconds, max(first_seconds - seconds, 0), result


def time_resampling(job: Job, fitted: Any, get_outputs: Callable[[Any], np.ndarray]) -> Timing:
    options = {"scheme": job.scheme, "progress": False}
    seconds, compile_seconds, boot = _time_warm_call(
        lambda: fitted.bootstrap(job.replicates, **options)
    )
    samples = tuple(boot.sample(i) for i in range(CHECKED_REPLICATES))
    return Timing(
        seconds / job.replicates, get_outputs(boot)[:CHECKED_REPLICATES], compile_seconds, samples
    )


def _time_jitted(job: Job, function: Callable[..., jax.Array]) -> Timing:
    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(function)
    arguments = job.data["x"].to_numpy(), job.data["y"].to_numpy(), job.knots
    seconds, compile_seconds, result = _time_warm_call(lambda: np.asarray(compiled(*arguments)))
    return Timing(seconds, [result[:CHECKED_ROWS]], compile_seconds)
