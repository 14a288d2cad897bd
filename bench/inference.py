"""Measure the size of the tests and the coverage of the intervals.

    python -m bench.inference [--times 1] [--seed 0] [--only NAME ...]

Reports any 5% test that rejects under 3% or over 7% of true nulls, and any 95% interval that covers
under 93%. Tests of overlapping smooths may be conservative, and are reported if they exceed their
level by two standard errors. `--times` extends the same sequence of data sets, which reduces the
Monte Carlo error.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import jaxsmooth as js

ROW_COUNT = 200
CYCLIC_BY_FACTOR = 'y ~ h + s(x, k=8, bs="cc") + s(x, by=h, k=8, bs="cc")'
LEVELS = {"5% test": 0.05, "1% test": 0.01, "0.1% test": 0.001}
ADDITIVE = 'y ~ s(x, k=10) + s(z, k=10) + s(w, k=10, bs="cc")'
GRID = pd.DataFrame({"x": np.linspace(0.02, 0.98, 25), "z": 0.5, "w": 0.5})

Outcomes = Iterator[dict[str, float]]


def check_coverage(interval: pd.DataFrame, truth: object) -> pd.Series:
    return (interval["lower"] <= truth) & (truth <= interval["upper"])


def simulate_additive(family: str, rng: np.random.Generator, data_set_count: int) -> Outcomes:
    """Only x has an effect. Huber's data have 5% of their errors ten times as large."""

    def compute_mean(x: pd.Series) -> np.ndarray:
        eta = 1 + np.sin(2 * np.pi * x.to_numpy())
        return np.exp(eta) if family == "poisson" else eta

    def draw_response(x: pd.Series) -> np.ndarray:
        if family == "poisson":
            return rng.poisson(compute_mean(x))
        is_outlier = (rng.random(len(x)) < 0.05) & (family == "huber")
        return rng.normal(compute_mean(x), np.where(is_outlier, 5, 0.5))

    data = pd.DataFrame(rng.random((ROW_COUNT, 3)), columns=["x", "z", "w"])
    initial_fit = js.fit(ADDITIVE, data.assign(y=draw_response(data["x"])), family=family)
    for _ in range(data_set_count):
        fit = initial_fit.refit(data.assign(y=draw_response(data["x"])))
        outcome = {
            "test of a null smooth": fit.terms["p_value"]["s(z)"] < 0.05,
            "test of a null cyclic smooth": fit.terms["p_value"]["s(w)"] < 0.05,
            "curve, pointwise": check_coverage(fit.interval(GRID), compute_mean(GRID["x"])).mean(),
            "curve, simultaneous": check_coverage(
                fit.interval(GRID, "simultaneous"), compute_mean(GRID["x"])
            ).all(),
        }
        if family == "gaussian":
            covered = check_coverage(fit.interval(GRID, "prediction"), draw_response(GRID["x"]))
            outcome["new response"] = covered.mean()
        yield outcome


def simulate_overlapping(
    formula: str, slope: float, amplitude: float, rng: np.random.Generator, data_set_count: int
) -> Outcomes:
    """The mean of 120 rows is slope·x + amplitude·sin(6x), so the formula's last smooth is 0."""
    for _ in range(data_set_count):
        x, z = rng.random((2, 120))
        y = rng.normal(slope * x + amplitude * np.sin(6 * x), 0.3)
        fit = js.fit(formula, {"x": x, "z": z, "h": np.tile(["u", "v"], 60), "y": y})
        yield {name: fit.terms["p_value"].iloc[-1] < level for name, level in LEVELS.items()}


def simulate_mixed(
    group_count: int, sds: tuple[float, ...], rng: np.random.Generator, data_set_count: int
) -> Outcomes:
    """Groups of 6 with a treatment between them, and random intercepts or intercepts and slopes."""
    g, t = np.repeat(np.arange(group_count), 6), np.tile(np.linspace(-1, 1, 6), group_count)
    data, q = pd.DataFrame({"g": g, "t": t, "treated": g % 2}), len(sds)

    def draw_data() -> pd.DataFrame:
        effects = rng.normal(0, sds, (group_count, q))[g] * np.vander(t, q, increasing=True)
        return data.assign(y=rng.normal(t + effects.sum(axis=1)))

    initial_fit = js.fit(f"y ~ t + treated + ({'1' if q == 1 else 't'} | g)", draw_data())
    for _ in range(data_set_count):
        fit = initial_fit.refit(draw_data())
        fixed = check_coverage(fit.interval(), [0, 1, 0])
        components = check_coverage(fit.variance_components(), [*sds, *[0] * (q - 1), 1]).to_numpy()
        yield {
            "effect between groups": fixed["treated"],
            "effect within groups": fixed["t"],
            "groups' sd": components[:q].mean(),
            **({"correlation": components[q]} if q > 1 else {}),
            "residual sd": components[-1],
        }


STUDIES = {
    "Gaussian": (partial(simulate_additive, "gaussian"), 600),
    "Huber": (partial(simulate_additive, "huber"), 400),
    "Poisson": (partial(simulate_additive, "poisson"), 400),
    "6 groups, sd 0": (partial(simulate_mixed, 6, (0.0,)), 200),
    "6 groups, sd 1": (partial(simulate_mixed, 6, (1.0,)), 400),
    "12 groups, slopes": (partial(simulate_mixed, 12, (1.0, 0.7)), 150),
    "By factor": (partial(simulate_overlapping, "y ~ h + s(x, k=8) + s(x, by=h, k=8)", 0, 1), 400),
    "Cyclic by factor": (partial(simulate_overlapping, CYCLIC_BY_FACTOR, 0, 1), 400),
    "Linear": (partial(simulate_overlapping, "y ~ x + s(x, k=8)", 1, 0), 400),
    "Tensor": (partial(simulate_overlapping, "y ~ s(x, k=9) + s(z, k=9) + te(x, z)", 0, 1), 400),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--times", type=float, default=1, help="multiplies the numbers of data sets"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    options, failures = parser.parse_args(), []
    print("| model | data sets | test or interval | rejected or covered, % | Monte Carlo error |")
    print("|---|---|---|---|---|")
    for study_index, (name, (study, data_set_count)) in enumerate(STUDIES.items()):
        if name not in options.only:
            continue
        rng = np.random.default_rng([options.seed, study_index])
        records = study(rng, round(data_set_count * options.times))
        outcomes = 100 * pd.DataFrame(records, dtype=float)
        for quantity, values in outcomes.items():
            rate, se, digits = values.mean(), values.sem(), 1 + (quantity in LEVELS)
            cells = name, str(len(values)), quantity, f"{rate:.{digits}f}", f"{se:.{digits}f}"
            print(f"| {' | '.join(cells)} |", flush=True)
            if quantity in LEVELS:
                is_valid = rate - 2 * se <= 100 * LEVELS[quantity]
            else:
                is_valid = 3 <= rate <= 7 if quantity.startswith("test") else rate >= 93
            if not is_valid:
                failures.append(f"{name}: {quantity}")
    if failures:
        print("\nOutside the target: " + "; ".join(failures))


if __name__ == "__main__":
    main()
