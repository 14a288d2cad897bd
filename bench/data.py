"""Seeded data for the benchmarks. The response is `y`, except in the scripts."""

import numpy as np
import pandas as pd

from bench.job import ScriptModel

ONE_SMOOTH = "y ~ s(x, k=40)"
TWO_SMOOTHS = "y ~ s(x0, k=10) + s(x1, k=10)"
FOUR_SMOOTHS = "y ~ s(x0, k=20) + s(x1, k=20) + s(x2, k=20) + s(x3, k=20)"
TEN_PREDICTORS = "y ~ " + " + ".join(f"x{j}" for j in range(10))
RANDOM_INTERCEPT = "y ~ x + (1 | g)"
RANDOM_SLOPE = "y ~ x + (x | g)"
SCRIPT = (
    ScriptModel("y ~ s(x0, k=10)", 120),
    ScriptModel("y ~ s(x1, k=20) + x2", 300),
    ScriptModel("y ~ s(x0, k=10) + s(x1, k=10)", 200),
    ScriptModel("y ~ s(x0, k=10) + s(x1, k=10) + s(x2, k=10)", 400),
    ScriptModel("count ~ s(x0, k=10)", 150, "poisson"),
    ScriptModel("count ~ s(x0, k=10) + s(x1, k=10)", 300, "poisson"),
    ScriptModel("event ~ s(x0, k=10) + x2", 500, "binomial"),
    ScriptModel("score ~ x0 + (1 | g)", 180),
    ScriptModel("score ~ x0 + x1 + (1 | g)", 400),
    ScriptModel("score ~ x0 + (x0 | g)", 240),
)
# The same classes of model as SCRIPT, with other formulas, basis dimensions and row counts.
PRIMING_SCRIPT = (
    ScriptModel("y ~ s(x1, k=12)", 140),
    ScriptModel("y ~ s(x0, k=16) + x1 + x2", 260),
    ScriptModel("y ~ s(x1, k=8) + s(x2, k=12)", 330),
    ScriptModel("y ~ s(x2, k=8) + s(x0, k=12) + s(x1, k=9)", 450),
    ScriptModel("count ~ s(x1, k=8) + x2", 220, "poisson"),
    ScriptModel("count ~ s(x1, k=12) + s(x2, k=8)", 350, "poisson"),
    ScriptModel("event ~ s(x1, k=8)", 420, "binomial"),
    ScriptModel("score ~ 1 + (1 | g)", 160),
    ScriptModel("score ~ x0 + x1 + x2 + (1 | g)", 320),
    ScriptModel("score ~ x0 + x1 + (x0 | g)", 280),
)
# A script that the library was not tuned on, and its priming script.
SECOND_SCRIPT = (
    ScriptModel("y ~ s(x2, k=25) + x0", 90),
    ScriptModel('y ~ s(x0, k=12, bs="cc") + s(x1, k=15)', 700),
    ScriptModel("y ~ te(x0, x1, k=5)", 600),
    ScriptModel("y ~ s(x0, k=20) + s(x1, k=20) + s(x2, k=20)", 2500),
    ScriptModel("count ~ s(x0, k=8) + s(x1, k=8) + s(x2, k=8)", 900, "poisson"),
    ScriptModel("event ~ s(x0, k=12) + s(x1, k=12)", 800, "binomial"),
    ScriptModel("event ~ s(x1, k=15) + x0 + x2", 1000, "binomial"),
    ScriptModel("score ~ x0 * x1 + (1 | g)", 1500),
    ScriptModel("score ~ x0 + x1 + x2 + (x0 | g)", 640),
    ScriptModel("score ~ x0 * x2 + (x0 | g)", 800),
)
SECOND_PRIMING_SCRIPT = (
    ScriptModel("y ~ s(x0, k=12)", 200),
    ScriptModel("y ~ s(x1, k=10) + s(x2, k=10)", 900),
    ScriptModel("y ~ s(x0, k=15) + s(x1, k=25) + s(x2, k=15)", 3000),
    ScriptModel("count ~ s(x1, k=10)", 600, "poisson"),
    ScriptModel("event ~ s(x2, k=10)", 700, "binomial"),
    ScriptModel("score ~ x2 + (1 | g)", 1200),
    ScriptModel("score ~ x0 + (x0 | g)", 560),
)


def generate_sine(n: int = 1000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.random(n)
    return pd.DataFrame({"x": x, "y": np.sin(2 * np.pi * x) + rng.normal(0, 0.3, n)})


def generate_gu_wahba(n: int = 5000) -> pd.DataFrame:
    """Gu and Wahba's four test functions, of which the last is zero."""
    rng = np.random.default_rng(0)
    x0, x1, x2, x3 = rng.random((4, n))
    y = rng.normal(0, 2, n)
    y += 2 * np.sin(np.pi * x0) + np.exp(2 * x1)
    y += 0.2 * x2**11 * (10 * (1 - x2)) ** 6 + 10 * (10 * x2) ** 3 * (1 - x2) ** 10
    return pd.DataFrame({"x0": x0, "x1": x1, "x2": x2, "x3": x3, "y": y}, copy=False)


def generate_counts(family: str, n: int = 2000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x0, x1 = rng.random((2, n))
    eta = np.sin(2 * np.pi * x0) + np.cos(2 * np.pi * x1)
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, 1 / (1 + np.exp(-eta)))
    return pd.DataFrame({"x0": x0, "x1": x1, "y": y.astype(float)})


def generate_collinear(n: int = 500) -> pd.DataFrame:
    """Ten predictors with correlation 0.9; 10% of `y` is shifted by ten standard deviations."""
    rng = np.random.default_rng(0)
    x = np.sqrt(0.9) * rng.normal(size=(n, 1)) + np.sqrt(0.1) * rng.normal(size=(n, 10))
    y = x @ np.linspace(-1, 2, 10) + rng.normal(size=n)
    y[: n // 10] += rng.choice([-10, 10], n // 10)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def generate_grouped(n: int = 100_000, group_count: int = 10_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=n), rng.permutation(n) % group_count
    y = 1 + 0.5 * x + rng.normal(size=group_count)[g] + rng.normal(size=n)
    return pd.DataFrame({"x": x, "g": g, "y": y})


def generate_script_data(seed: int, n: int = 600, group_size: int = 10) -> pd.DataFrame:
    """Predictors x0, x1 and x2, groups g, and one response for each class of model."""
    rng = np.random.default_rng(seed)
    x0, x1, x2 = rng.random((3, n))
    g = np.arange(n) // group_size
    eta = np.sin(2 * np.pi * x0) + np.cos(2 * np.pi * x1) + 4 * (x2 - 0.5) ** 2
    intercepts, slopes = rng.normal(0, [[1], [2]], (2, g.max() + 1))[:, g]
    responses = {
        "y": rng.normal(eta, 0.5),
        "count": rng.poisson(np.exp(eta)),
        "event": rng.binomial(1, 1 / (1 + np.exp(-1.5 * eta))),
        "score": rng.normal(intercepts + (1 + slopes) * x0 + x1, 0.5),
    }
    return pd.DataFrame({"x0": x0, "x1": x1, "x2": x2, "g": g} | responses)


def generate_additive(smooth_count: int, n: int = 2000) -> pd.DataFrame:
    """A sum of sines of x0, x1, ..., each with a different phase."""
    rng = np.random.default_rng(0)
    x = rng.random((n, smooth_count))
    mean = np.sin(2 * np.pi * x + np.arange(smooth_count)).sum(axis=1)
    return pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(mean))


def generate_by_level(level_count: int, n: int = 2000) -> pd.DataFrame:
    """A sine of x with a different phase in each level of the factor f."""
    rng = np.random.default_rng(0)
    x, level = rng.random(n), np.arange(n) % level_count
    y = rng.normal(np.sin(2 * np.pi * x + level), 0.3)
    return pd.DataFrame({"x": x, "f": pd.Categorical(level), "y": y})


def load_sleepstudy() -> pd.DataFrame:
    from jaxsmooth import datasets  # lazy, so that the other rows' parent process needs no JAX

    columns = {"Reaction": "y", "Days": "x", "Subject": "g"}
    return datasets.load("sleepstudy").rename(columns=columns).astype({"g": int})
