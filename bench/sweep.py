"""Time every option against an optimized baseline, on skewed and tied x.

    python -m bench.sweep [GROUP ...] [--sizes 50 5000 500000] [--only TEXT]

The first case of each group is its baseline. Times are warm, and for one fit or replicate.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxsmooth as js
from bench.job import measure_min_time, time_call
from bench.report import format_duration, format_table

SMOOTH, LINEAR = "y ~ s(x, k=12)", "y ~ x + a + b + c + d"
RULES = ("hoerl-kennard", 0.01, "hkb", "lawless-wang", "kibria", "gcv", "loocv", "reml")
Case = Callable[[pd.DataFrame], float]


def make_data(n: int) -> pd.DataFrame:
    rng = np.random.default_rng(n)
    x = rng.lognormal(0, 0.7, n).round(1 if n < 1000 else 2)
    eta = np.sin(1.5 * np.log1p(x) ** 2)
    columns = {name: x + rng.normal(0, 0.3, n) for name in "abcd"} | {
        "x": x,
        "g": np.arange(n) // 5,
        "y": rng.normal(eta, 0.5),
        "binomial": rng.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": rng.poisson(np.exp(1 + eta)),
        "gamma": rng.gamma(4, np.exp(eta) / 4),
        "negbin": rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta))),
    }
    return pd.DataFrame(columns)


def _time_warm_call(call: Callable[[], Any]) -> float:
    call()
    return measure_min_time(call, min_total_seconds=0.2)


def _time_replicate(run_batch: Callable[[int], Any], n: int) -> float:
    """The time of a replicate, in a batch long enough to fill its chunks."""
    run_batch(1)
    replicate_count = 1024 if n < 100_000 else 16
    while (seconds := time_call(partial(run_batch, replicate_count))[0]) < 0.2:
        replicate_count *= 4
    return seconds / replicate_count


SPLINES: dict[str, Callable[[pd.DataFrame], Any]] = {
    "cr, REML": partial(js.fit, SMOOTH),
    **{bs: partial(js.fit, f'y ~ s(x, k=12, bs="{bs}")') for bs in ("ps", "cc", "trunc")},
    **{name: partial(js.fit, SMOOTH, method=name) for name in ("ml", "gcv", "loocv")},
    "huber": partial(js.fit, SMOOTH, family="huber"),
    **{
        name: partial(js.fit, SMOOTH.replace("y", name), family=name)
        for name in ("binomial", "poisson", "gamma", "negbin")
    },
}
RIDGES = {
    **{f"k={k}": partial(js.ridge, LINEAR, k=k) for k in RULES},
    **{name: partial(js.ridge, LINEAR, estimator=name) for name in ("silvapulle", "huber")},
}


def _time_fit(model: Callable, data: pd.DataFrame) -> float:
    return _time_warm_call(partial(model, data))


def _time_bootstrap(model: Callable, scheme: str, data: pd.DataFrame) -> float:
    options = {
        "cluster": {"cluster": data["g"]},
        "wild-cluster": {"cluster": data["g"]},
        "stratified": {"strata": data["g"] % 3},
        "block": {"block_length": 5},
    }.get(scheme, {})
    return _time_replicate(
        partial(model(data).bootstrap, scheme=scheme, progress=False, **options), len(data)
    )


def _time_fit_and_method(method: Callable, data: pd.DataFrame) -> float:
    """Includes the fit, because a `Fit` caches derived quantities."""
    return _time_warm_call(lambda: method(js.fit(SMOOTH, data), data))


def _time_simulation(data: pd.DataFrame) -> float:
    fit = js.fit(SMOOTH, data)
    model, mean = fit.model, fit.fitted.to_numpy()

    def trial(key: jax.Array) -> dict:
        y = mean + fit.sigma * jax.random.normal(key, mean.shape)
        return {"edf": js.core.solve(model, y).edf}

    return _time_replicate(partial(js.simulate, trial, progress=False), len(data))


def _make_scheme_cases(*names: str) -> dict[str, Case]:
    return {name: partial(_time_bootstrap, SPLINES["cr, REML"], name) for name in names}


FIT_METHODS = {
    "fit alone": lambda fit, data: fit,
    "predict": lambda fit, data: fit.predict(data),
    "interval": lambda fit, data: fit.interval(data),
    "simultaneous interval, 50 rows": lambda fit, data: fit.interval(data[:50], "simultaneous"),
    "summary": lambda fit, data: str(fit.summary()),
    "influence": lambda fit, data: fit.influence().se,
}
GROUPS: dict[str, dict[str, Case]] = {
    "fit": {name: partial(_time_fit, model) for name, model in SPLINES.items()},
    "ridge": {name: partial(_time_fit, model) for name, model in RIDGES.items()},
    "use": {name: partial(_time_fit_and_method, method) for name, method in FIT_METHODS.items()},
    "new-y": _make_scheme_cases("wild", "wild-mammen", "wild-cluster", "residual", "parametric")
    | {"simulate": _time_simulation},
    "new-counts": _make_scheme_cases("pairs", "bayesian", "cluster", "stratified", "block"),
    "fit-pairs": {
        name: partial(_time_bootstrap, model, "pairs") for name, model in SPLINES.items()
    },
    "ridge-pairs": {
        name: partial(_time_bootstrap, model, "pairs") for name, model in RIDGES.items()
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[50, 5000, 500_000])
    parser.add_argument("--only", nargs="+", help="cases to run in addition to the baseline")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # GCV on repeated rows, and separation at n = 50
    data = [make_data(n) for n in options.sizes]
    for group in options.groups or GROUPS:
        rows, baseline_times = [], []
        for name, case in GROUPS[group].items():
            if baseline_times and options.only and name not in options.only:
                continue
            times = [case(frame) for frame in data]
            baseline_times = baseline_times or times
            jax.clear_caches()  # hundreds of programs would exhaust the memory mappings
            cells = {
                f"n = {len(frame):,}": f"{format_duration(seconds)} ({seconds / baseline:.1f}×)"
                for frame, seconds, baseline in zip(data, times, baseline_times, strict=True)
            }
            rows.append({group: name} | cells)
        print(format_table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
