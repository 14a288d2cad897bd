"""Padding to a shared shape changes no result, and lets other formulas reuse a program."""

import numpy as np
import pandas as pd
import pytest

import jaxsmooth as js
from jaxsmooth.fitting import shape_buckets
from jaxsmooth.runtime import effort
from jaxsmooth.runtime.programs import get_program

rng = np.random.default_rng(0)
N = 120
DATA = pd.DataFrame(rng.uniform(size=(N, 3)), columns=["x", "z", "w"]).assign(g=np.arange(N) % 12)
ETA = np.sin(6 * DATA.x) + (1 + DATA.z) * rng.normal(size=12)[DATA.g] / 2
DATA = DATA.assign(y=rng.normal(ETA, 0.3), count=rng.poisson(np.exp(ETA)))
DATA["exact"] = np.sin(6 * DATA.x) + 1e-4 * rng.normal(size=N)  # λ far below its reference value


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("exact ~ s(x, k=25)", {"method": "ml", "weights": "w"}),
        ("y ~ z + (z | g)", {}),
        ("count ~ s(x, k=8) + offset(w)", {"family": "poisson"}),
        ("y ~ s(x, k=8) + s(z, k=6)", {"method": "gcv"}),
        ("y ~ te(x, z, k=4)", {"lam": [0.1, 2.0]}),
    ],
)
def test_padding_changes_no_result(monkeypatch, formula, options):
    def compute_results():
        fit = js.fit(formula, DATA, **options)
        estimates = np.concatenate([fit.coef, fit.se, [fit.sigma, fit.loglik, fit.aic]])
        return estimates, fit.interval(DATA.head())

    padded_estimates, padded_limits = compute_results()
    monkeypatch.setattr(shape_buckets, "COLUMN_BUCKETS", (0,))
    estimates, limits = compute_results()
    np.testing.assert_allclose(padded_estimates, estimates, rtol=1e-6, atol=1e-7)
    # A mixed model's degrees of freedom come from finite differences.
    np.testing.assert_allclose(padded_limits, limits, atol=1e-5)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("y ~ s(x, k=8)", "y ~ z + w + s(x, k=20)", {}),
        ("y ~ x + (1 | g)", "y ~ x + z + w + (1 | g)", {}),
        ("y ~ s(x, k=8)", "y ~ z + s(x, k=12)", {"family": "huber"}),
        ("y ~ s(x, k=8) + s(z, k=6)", "y ~ s(x, k=8) + s(z, k=6) + s(w, k=7)", {}),
        ("count ~ s(x, k=8)", "count ~ s(x, k=8) + te(z, w, k=3)", {"family": "poisson"}),
    ],
)
def test_another_formula_and_size_compile_nothing(first, second, options):
    str(js.fit(first, DATA, **options).summary())
    program_count = get_program.cache_info().misses
    str(js.fit(second, DATA[DATA.g < 7], t=2, **options).summary())
    assert get_program.cache_info().misses == program_count


def test_a_long_loop_switches_to_an_exact_shape_with_the_same_result(monkeypatch):
    padded = js.fit("y ~ s(x, k=7)", DATA)
    program_count = get_program.cache_info().misses
    monkeypatch.setattr(effort, "MIN_OPTIMIZED_CALLS", 2)
    exact = js.fit("y ~ s(x, k=7)", DATA)
    assert get_program.cache_info().misses == program_count + 1
    np.testing.assert_allclose(exact.fitted, padded.fitted, atol=1e-9)
