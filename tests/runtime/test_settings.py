"""Results do not depend on the caller's JAX settings, threads or CPU quota."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
import settings_process
from jax.tree_util import Partial

import jaxsmooth as js
from jaxsmooth import batch
from jaxsmooth.batch import sizes
from jaxsmooth.batch.random import generate_normal
from jaxsmooth.runtime import settings

_rng = np.random.default_rng(0)
DATA = {"x": _rng.normal(size=30), "y": _rng.poisson(3, 30), "g": np.arange(30) % 5}
USER_SETTINGS = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_threefry_partitionable": False,
    "jax_default_prng_impl": "rbg",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
}


@contextmanager
def use_global_settings(values):
    """Process-wide, as users set them, so that the runner's threads see them too."""
    previous = {name: getattr(jax.config, name) for name in values}
    for name, value in values.items():
        jax.config.update(name, value)
    try:
        yield
        assert {name: getattr(jax.config, name) for name in values} == values
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


def draw_trial(key):
    return {"draws": jax.random.normal(key, (2, 3)) + jnp.arange(3), "missing": jnp.nan}


def compute_results():
    poisson_fit = js.fit("y ~ x", DATA, family="poisson")
    boot = js.ridge("y ~ x", DATA).bootstrap(8, "parametric")
    tables = [
        poisson_fit.coef,
        poisson_fit.interval({"x": [0.5]}, "prediction"),
        js.fit("y ~ x + (1 | g)", DATA).coef,
        boot.sample(3),
        boot.interval(statistic=lambda replicate: replicate.coef),
        js.simulate(draw_trial, 3).frame,
    ]
    return np.concatenate([table.to_numpy(float).ravel() for table in tables])


def test_results_ignore_user_settings():
    with use_global_settings(USER_SETTINGS), jax.transfer_guard("disallow_explicit"):
        actual = compute_results()  # first, so that the programs are traced under these settings
    np.testing.assert_array_equal(actual, compute_results())


def test_seeded_draws_match_jax_defaults():
    with use_global_settings(USER_SETTINGS):
        frame = js.simulate(draw_trial, 1, seed=4).frame
    with jax.enable_x64(True):
        expected = draw_trial(batch.replicate_key(jax.random.key(4), 0))["draws"]
    np.testing.assert_allclose(frame.filter(like="draws").to_numpy()[0], expected.ravel())


def test_pure_functions_accept_strict_promotion(x64):
    def compute_means(key, y):
        fitted, leverage = jnp.zeros(30, jnp.float32), jnp.full(30, 0.25, jnp.float32)
        schemes = [
            batch.pairs(y),
            batch.bayesian(y),
            batch.cluster(y, DATA["g"]),
            batch.stratified(y, DATA["g"]),
            batch.block(y, 4),
            batch.residual(y, fitted, leverage, jnp.arange(1, 31)),
            batch.wild(y, fitted, leverage, "mammen", DATA["g"]),
            batch.parametric(Partial(lambda y, key: y + generate_normal(key, 30), y), 30),
        ]
        return sum(batch.bootstrap(key, jnp.dot, scheme, 3).sum() for scheme in schemes)

    def evaluate():
        function = jax.jit(jax.value_and_grad(lambda y: compute_means(key, y)))
        return np.hstack(function(DATA["x"]))

    key = jax.random.key(1)
    with use_global_settings(USER_SETTINGS):
        actual = evaluate()
    np.testing.assert_array_equal(actual, evaluate())


def test_thread_count_follows_cpu_quota(monkeypatch):
    for quota in (1, 5):
        monkeypatch.setattr(joblib, "cpu_count", lambda quota=quota: quota)
        assert sizes.choose_thread_count(jax.devices("cpu")[:1], 100) == quota


def test_overlapping_runs_restore_blas_threads(monkeypatch):
    """The first run to start ends first, so nested save and restore would leave one thread."""
    blas = SimpleNamespace(thread_count=4)

    @contextmanager
    def limit_threads(limits):
        previous, blas.thread_count = blas.thread_count, limits
        yield
        blas.thread_count = previous

    def run_under_limit():
        with settings.use_serial_blas():
            has_entered.set()
            assert may_exit.wait(60)

    blas.limit, has_entered, may_exit = limit_threads, Event(), Event()
    monkeypatch.setattr(settings, "_get_blas_controller", lambda: blas)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_under_limit)
        assert has_entered.wait(60)
        with settings.use_serial_blas():
            count_while_running = blas.thread_count
            may_exit.set()
            first.result()
    assert (count_while_running, blas.thread_count) == (1, 4)


def test_concurrent_bootstraps_match_sequential_ones():
    def compute_coefficients(seed):
        return js.ridge("y ~ x", DATA).bootstrap(1500, "parametric", seed).coef

    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(compute_coefficients, range(3)))
    np.testing.assert_array_equal(actual, list(map(compute_coefficients, range(3))))


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
@pytest.mark.parametrize("name", ["check_fork", "check_import_after_fork", "check_default_device"])
def test_in_new_process(name):
    command = [sys.executable, settings_process.__file__, name]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
