"""Measure the coverage of the bootstrap's default 95% intervals.

    python -m bench.coverage [--data-sets 1000] [--seed 0] [--only TABLE ...]

The targets are 93–98% for curves, averaged over x, at least 92% for ridge coefficients, and at
least 93% for a coefficient that depends on a few groups or rows.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import jaxsmooth as js
from bench.inference import check_coverage
from bench.report import format_table

REPLICATES = 500
METHODS = ("adjusted", "percentile")
Curve = Callable[[np.ndarray], np.ndarray]

TRUTHS: dict[str, Curve] = {
    "sin 2πx": lambda x: np.sin(2 * np.pi * x),
    "x + 2·exp(−128(x − ½)²)": lambda x: x + 2 * np.exp(-128 * (x - 0.5) ** 2),
    "x": lambda x: x,
}
NOISE_SDS: dict[str, Curve] = {"0.3": lambda x: 0.3 + 0 * x, "0.1 + 0.4x": lambda x: 0.1 + 0.4 * x}

# Rows, correlations and coefficients. The first is Şamkar, Alpu and Altan's tourism example.
TOURISM = [[1, 0.952667, 0.937936], [0.952667, 1, 0.873023], [0.937936, 0.873023, 1]]
DESIGNS = {
    "n = 20, p = 3, correlations 0.87–0.95": (20, np.array(TOURISM), [4.0, -0.1, -1.0]),
    "n = 50, p = 6, correlations 0.99": (50, 0.99 + 0.01 * np.eye(6), [1, -1, 2, 0, 0.5, -2]),
}
ESTIMATORS = ("least-squares", "silvapulle", "huber")


def draw_groups(group_count: int, group_sd: float, rng: np.random.Generator) -> pd.DataFrame:
    """Groups of 10 rows, half of them with x = 1. The residual sd is 1."""
    g = np.repeat(np.arange(group_count), 10)
    effects = rng.normal(0, group_sd, group_count)
    return pd.DataFrame({"g": g, "x": g % 2 * 1.0, "y": rng.normal(effects[g])})


def draw_rare_level(rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame({"x": 1.0 * (np.arange(40) < 3), "y": rng.normal(size=40)})


def draw_high_leverage_row(rng: np.random.Generator) -> pd.DataFrame:
    """The first row's leverage is about 0.7."""
    return pd.DataFrame({"x": np.append(10, rng.normal(size=39)), "y": rng.normal(size=40)})


# The data, the model and the schemes, of which the first is the default. The true slope of x is 0.
MIXED = partial(js.fit, "y ~ x + (1 | g)"), ("parametric", "cluster", "wild-cluster")
LINEAR = partial(js.fit, "y ~ x"), ("wild", "pairs", "bayesian")
RIDGE = partial(js.ridge, "y ~ x"), ("wild",)
SMALL_SAMPLES = {
    "4 groups, sd 1": (partial(draw_groups, 4, 1.0), *MIXED),
    "6 groups, sd 1": (partial(draw_groups, 6, 1.0), *MIXED),
    "A level with 3 rows": (draw_rare_level, *LINEAR),
    "A level with 3 rows, ridge": (draw_rare_level, *RIDGE),
    "A row of leverage 0.7": (draw_high_leverage_row, *LINEAR),
    "A row of leverage 0.7, ridge": (draw_high_leverage_row, *RIDGE),
    "4 groups, sd 0.4": (partial(draw_groups, 4, 0.4), MIXED[0], ("parametric",)),
    "6 groups, sd 0.4": (partial(draw_groups, 6, 0.4), MIXED[0], ("parametric",)),
}


def measure_slope_coverage(
    fit: js.Fit | js.RidgeFit, scheme: str, rng: np.random.Generator
) -> list[float]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* refits failed")  # resamples that lose a level
        boot = fit.bootstrap(REPLICATES, scheme, seed=int(rng.integers(2**31)))
        return [check_coverage(boot.interval(method=method), 0)["x"] for method in METHODS]


def measure_curve_coverage(truth: Curve, noise: Curve, rng: np.random.Generator) -> list[float]:
    x = rng.random(200)
    fit = js.fit("y ~ s(x, k=24)", {"x": x, "y": rng.normal(truth(x), noise(x))})
    boot = fit.bootstrap(REPLICATES, seed=int(rng.integers(2**31)))
    return [check_coverage(boot.interval({"x": x}, method=m), truth(x)).mean() for m in METHODS]


def measure_ridge_coverage(design: tuple, estimator: str, rng: np.random.Generator) -> list[float]:
    n, correlations, slopes = design
    x = rng.multivariate_normal(np.zeros(len(slopes)), correlations, n)
    data = pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(x @ slopes))
    boot = js.ridge("y ~ .", data, estimator=estimator).bootstrap(
        REPLICATES, seed=int(rng.integers(2**31))
    )
    return [check_coverage(boot.interval(method=m).iloc[1:], slopes).mean() for m in METHODS]


def summarize_coverage(
    outcomes: list[list[float]], min_percent: float, max_percent: float
) -> dict[str, str]:
    default, percentile = 100 * np.transpose(outcomes)
    return {
        "default, %": f"{default.mean():.1f} ± {default.std() / np.sqrt(len(default)):.1f}",
        "percentile, %": f"{percentile.mean():.1f}",
        "target": "met" if min_percent <= default.mean() <= max_percent else "missed",
    }


def measure_curves(rng: np.random.Generator, data_set_count: int) -> Iterator[dict]:
    for truth, noise in product(TRUTHS, NOISE_SDS):
        outcomes = [
            measure_curve_coverage(TRUTHS[truth], NOISE_SDS[noise], rng)
            for _ in range(data_set_count)
        ]
        yield {"truth": truth, "noise sd": noise} | summarize_coverage(outcomes, 93, 98)


def measure_ridge(rng: np.random.Generator, data_set_count: int) -> Iterator[dict]:
    for design, estimator in product(DESIGNS, ESTIMATORS):
        outcomes = [
            measure_ridge_coverage(DESIGNS[design], estimator, rng) for _ in range(data_set_count)
        ]
        yield {"design": design, "estimator": estimator} | summarize_coverage(outcomes, 92, 100)


def measure_small_samples(rng: np.random.Generator, data_set_count: int) -> Iterator[dict]:
    for design, (draw_data, fit_model, schemes) in SMALL_SAMPLES.items():
        fits = [fit_model(draw_data(rng)) for _ in range(data_set_count)]
        for scheme in schemes:
            outcomes = [measure_slope_coverage(fit, scheme, rng) for fit in fits]
            yield {"design": design, "scheme": scheme} | summarize_coverage(outcomes, 93, 100)


TABLES = {"curves": measure_curves, "ridge": measure_ridge, "small": measure_small_samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    for name in options.only:
        rows = TABLES[name](np.random.default_rng(options.seed), options.data_sets)
        print(format_table(list(rows)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
