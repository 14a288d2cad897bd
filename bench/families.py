"""Quantile regression against gamrs, and the other families against mgcv.

`python -m bench.families quantile [replicates]` prints the error and coverage of quantile curves.
`python -m bench.families mgcv` prints the differences from tests/reference/distributions.json.
`python -m bench.families gradients [case ...]` compares gradients with finite differences.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bench.job import Job, Timing, measure_min_time
from bench.row_types import Peer, Row

FORMULA, BASIS_SIZE = 'y ~ s(x, bs="cr", k=20)', 20
REFERENCE_PATH = Path(__file__).parents[1] / "tests/reference/distributions.json"
QUANTILES, TIMED_QUANTILE = (0.1, 0.5, 0.9), 0.9
# The distribution of y less its trend, given x. The last is not of location-scale form.
SCENARIOS: dict[str, Callable[[np.ndarray], Any]] = {
    "gamma": lambda x: stats.gamma(2, scale=0.1 + 0.5 * x),
    "lognormal": lambda x: stats.lognorm(0.7, scale=0.4 + 0.3 * np.sin(2 * np.pi * x)),
    "varying skew": lambda x: stats.gamma(1 + 5 * x, scale=0.3),
}


def compute_trend(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * np.pi * x) + np.exp(-60 * (x - 0.6) ** 2)


def generate_skewed(n: int, scenario: str = "gamma", seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    return pd.DataFrame({"x": x, "y": compute_trend(x) + SCENARIOS[scenario](x).rvs(n, rng)})


def fit_ours(data: pd.DataFrame, quantile: float) -> Any:
    import jaxsmooth as js

    return js.fit(FORMULA, data, family="quantile", quantile=quantile)


def fit_gamrs(data: pd.DataFrame, quantile: float) -> Any:
    import gamrs

    x, y = data[["x"]].to_numpy(), data["y"].to_numpy()
    return gamrs.fit_quantile(x, y, quantile, BASIS_SIZE, sigma="qgam")


def time_ours(job: Job) -> Timing:
    fit = partial(fit_ours, job.data, TIMED_QUANTILE)
    outputs = [fit().predict(job.check_data)]
    return Timing(measure_min_time(fit), outputs)


def time_gamrs(job: Job) -> Timing:
    fit = partial(fit_gamrs, job.data, TIMED_QUANTILE)
    outputs = [np.asarray(fit().predict(job.check_data[["x"]].to_numpy()))]
    return Timing(measure_min_time(fit), outputs)


def compare_quantile_curves(replicates: int, n: int = 500) -> pd.DataFrame:
    """Root mean squared errors, and the mean coverage of our 95% intervals, on a grid of x."""
    x, records = np.linspace(0.01, 0.99, 99), []
    for scenario, quantile, seed in product(SCENARIOS, QUANTILES, range(1000, 1000 + replicates)):
        data = generate_skewed(n, scenario, seed)
        truth = compute_trend(x) + SCENARIOS[scenario](x).ppf(quantile)
        fit = fit_ours(data, quantile)
        interval = fit.interval({"x": x})
        records.append(
            {
                "scenario": scenario,
                "quantile": quantile,
                "ours": np.mean((interval["estimate"] - truth) ** 2),
                "gamrs": np.mean((fit_gamrs(data, quantile).predict(x[:, None]) - truth) ** 2),
                "coverage": np.mean((interval["lower"] < truth) & (truth < interval["upper"])),
                "failures": fit.status == "not-converged",
            }
        )
    means = pd.DataFrame(records).groupby(["scenario", "quantile"]).mean()
    return means.assign(ours=means["ours"] ** 0.5, gamrs=means["gamrs"] ** 0.5)


def fit_reference_case(case: dict) -> Any:
    import jaxsmooth as js

    data, link = pd.DataFrame(case["data"]), "log" if case["family"] == "gaussian" else None
    return js.fit(case["formula"], data, "reml", case["family"], link, weights="w")


def compute_gradient_error(name: str) -> float:
    """The relative error of a directional derivative in y, for a reference case or "quantile"."""
    import jax

    if name == "quantile":
        data = generate_skewed(400)
        fit = fit_ours(data, TIMED_QUANTILE)
    else:
        case = json.loads(REFERENCE_PATH.read_text())[name]
        data, fit = case["data"], fit_reference_case(case)
    y = np.array(data["y"], float)
    direction = y * (y != 1) * np.random.default_rng(0).normal(size=len(y))  # stays in range

    def compute_summary(response: jax.Array) -> jax.Array:
        result = fit.spec.solve({"y": response})
        return jax.numpy.sin(result.fitted / y.std()).sum() + result.edf

    with jax.enable_x64():
        evaluate = jax.jit(jax.value_and_grad(compute_summary))
        upper, lower = (evaluate(y + step * direction)[0] for step in (1e-6, -1e-6))
        return float(abs(evaluate(y)[1] @ direction / ((upper - lower) / 2e-6) - 1))


def compare_with_mgcv() -> pd.DataFrame:
    """The largest difference in fitted values, over sd(y), and relative one in standard errors."""
    records = {}
    for name, case in json.loads(REFERENCE_PATH.read_text()).items():
        data, fit = pd.DataFrame(case["data"]), fit_reference_case(case)
        records[name] = {
            "fitted": np.abs(fit.predict() - case["fitted"]).max() / data["y"].std(),
            "se": np.abs(fit.interval(data, scale="link")["se"] / case["se"] - 1).max(),
        }
    return pd.DataFrame(records).T


ROWS = (
    Row(
        "V-quantile",
        "one fit of the 0.9 quantile; n = 5,000, k = 20",
        "families:time_ours",
        FORMULA,
        partial(generate_skewed, 5000),
        (Peer("gamrs", "families:time_gamrs", same_model=False),),
        speedup=2,
    ),
)

if __name__ == "__main__":
    if sys.argv[1] == "mgcv":
        print(compare_with_mgcv().to_string(float_format="%.1e"))
    elif sys.argv[1] == "gradients":
        print({name: compute_gradient_error(name) for name in sys.argv[2:] or ["quantile"]})
    else:
        count = int(sys.argv[2]) if len(sys.argv) > 2 else 50
        print(compare_quantile_curves(count).round(3))
