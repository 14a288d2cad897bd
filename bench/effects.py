"""Measure the size of the term, contrast and likelihood-ratio tests, and the time of each call.

    python -m bench.effects size [--count 1000] [--only NAME ...]
    python -m bench.effects time MODEL CALL ...

`size` prints the rejection rate of 5% tests under true nulls. `time` prints the seconds that a new
process needs to import, fit and summarize, and those that one call adds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

START_TIME = time.perf_counter()

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402

import jaxsmooth as js  # noqa: E402

PValues = Iterator[dict[str, float]]
GRID = {"x": np.linspace(0.05, 0.95, 20)}


def compute_ratio_p_value(small: js.Fit, large: js.Fit, **options: object) -> float:
    return js.anova(small, large, **options)["p_value"].iloc[1]


def simulate_split_plot(rng: np.random.Generator, count: int) -> PValues:
    """The layout and variances of oats, without every seventh row."""
    data = js.datasets.load("oats").query("index % 7 != 0")
    block, plot = data.index // 12, data.index // 4
    for _ in range(count):
        y = rng.normal(rng.normal(0, 14, 6)[block] + rng.normal(0, 10, 18)[plot], 13)
        fit = js.fit("y ~ variety * C(nitrogen) + (1 | block/variety)", data.assign(y=y))
        names = "F, whole plots", "F, subplots", "F, interaction"
        yield dict(zip(names, fit.anova()["p_value"], strict=True)) | {
            "type 2 F, whole plots": fit.anova(2)["p_value"].iloc[0],
            "Tukey, subplots": fit.pairwise("nitrogen")["p_value"].min(),
        }


def simulate_longitudinal(subject_count: int, rng: np.random.Generator, count: int) -> PValues:
    """Three arms and five visits, a fifth of them missing. Only the intercepts vary."""
    subject, t = np.divmod(np.flatnonzero(rng.random(5 * subject_count) > 0.2), 5)
    data = pd.DataFrame({"id": subject, "t": t, "arm": np.array(list("abc"))[subject % 3]})
    for _ in range(count):
        sample = data.assign(y=rng.normal(t + rng.normal(size=subject_count)[subject]))
        formulas = "t + (1 | id)", "t + arm + (1 | id)", "t + (t | id)"
        null, arms, slopes = (js.fit(f"y ~ {formula}", sample, "ml") for formula in formulas)
        yield {
            "likelihood ratio, arms": compute_ratio_p_value(null, arms),
            "likelihood ratio, random slopes": compute_ratio_p_value(null, slopes),
        }


def simulate_additive(rng: np.random.Generator, count: int) -> PValues:
    """150 rows in two groups that share one sine in x."""
    data = pd.DataFrame(
        {"x": rng.random(150), "z": rng.random(150), "f": rng.choice(["a", "b"], 150)}
    )
    for _ in range(count):
        sample = data.assign(y=rng.normal(np.sin(6 * data["x"]), 0.5))
        formulas = "f + s(x, by=f, k=8)", "s(x, k=8)", "s(x, k=8) + z", "s(x, k=8) + s(z, k=8)"
        curves, null, line, smooth = (js.fit(f"y ~ {formula}", sample) for formula in formulas)
        band = curves.contrast(GRID | {"f": "a"}, GRID | {"f": "b"}, "simultaneous")
        yield {
            "F": curves.anova()["p_value"].iloc[0],
            "simultaneous difference": band["p_value"].min(),
            "likelihood ratio, a smooth": compute_ratio_p_value(null, smooth),
            "likelihood ratio, line or smooth": compute_ratio_p_value(line, smooth),
        }


def simulate_factor(
    formula: str, options: dict, draw_response: Callable, rng: np.random.Generator, count: int
) -> PValues:
    """30 series of 6 rows, with a factor of three unequal levels between the series."""
    g, t = np.divmod(np.arange(180), 6)
    data = pd.DataFrame({"g": g, "t": t, "f": np.repeat(list("abc"), [42, 60, 78])})
    for _ in range(count):
        fit = js.fit(formula, data.assign(y=draw_response(rng)), **options)
        yield {"Wald": fit.anova()["p_value"]["f"], "Tukey": fit.pairwise("f")["p_value"].min()}


def draw_autoregression(rng: np.random.Generator) -> np.ndarray:
    correlation = 0.6 ** np.abs(np.subtract.outer(np.arange(6), np.arange(6)))
    return rng.multivariate_normal(np.zeros(6), correlation, 30).ravel()


def draw_grouped_counts(rng: np.random.Generator) -> np.ndarray:
    return rng.poisson(np.exp(np.repeat(rng.normal(1, 0.5, 30), 6)))


STUDIES = {
    "Split plot": simulate_split_plot,
    "15 subjects": partial(simulate_longitudinal, 15),
    "60 subjects": partial(simulate_longitudinal, 60),
    "Additive": simulate_additive,
    "Poisson": partial(
        simulate_factor, "y ~ f + t", {"family": "poisson"}, lambda r: r.poisson(3, 180)
    ),
    "Huber": partial(
        simulate_factor, "y ~ f + t", {"family": "huber"}, lambda r: r.standard_t(3, 180)
    ),
    "AR(1)": partial(
        simulate_factor, "y ~ f + t", {"correlation": "ar1(t | g)"}, draw_autoregression
    ),
    "Poisson mixed": partial(
        simulate_factor, "y ~ f + t + (1 | g)", {"family": "poisson"}, draw_grouped_counts
    ),
}
FORMULAS = {  # the model, and a smaller one
    "mixed": (
        "yield ~ variety * nitrogen + (1 | block/variety)",
        "yield ~ nitrogen + (1 | block/variety)",
    ),
    "additive": ("yield ~ variety + s(nitrogen, k=4)", "yield ~ s(nitrogen, k=4)"),
}
NEW = {"nitrogen": np.linspace(0, 0.6, 50), "variety": "Victory"}
CALLS = {
    "anova": lambda fit, _: fit.anova(2),
    "marginal_means": lambda fit, _: fit.marginal_means("variety"),
    "pairwise": lambda fit, _: fit.pairwise("variety"),
    "contrast": lambda fit, _: fit.contrast(NEW, NEW | {"variety": "Marvellous"}, "simultaneous"),
    "design_matrix": lambda fit, _: fit.design_matrix(NEW),
    "sample_posterior": lambda fit, _: fit.sample_posterior(),
    "js.anova": lambda fit, small: js.anova(small, fit),
}


def print_sizes(options: argparse.Namespace) -> None:
    for index, (name, study) in enumerate(STUDIES.items()):
        if name in options.only:
            p_values = pd.DataFrame(study(np.random.default_rng(index), options.count))
            for test, rate in (100 * (p_values < 0.05).mean()).items():
                print(f"| {name} | {options.count} | {test} | {rate:.1f} |", flush=True)


def print_time(options: argparse.Namespace) -> None:
    data, (formula, small_formula) = js.datasets.load("oats"), FORMULAS[options.model]
    fit = js.fit(formula, data)
    str(fit.summary())
    base = time.perf_counter() - START_TIME
    small = js.fit(small_formula, data)
    for name in options.calls:
        start = time.perf_counter()
        CALLS[name](fit, small)
        added = time.perf_counter() - start
        print(f"| {options.model} | {base:.2f} | {name} | {added:.3f} | {added / base:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    size, timing = commands.add_parser("size"), commands.add_parser("time")
    size.add_argument("--count", type=int, default=1000)
    size.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    size.set_defaults(run=print_sizes)
    timing.add_argument("model", choices=FORMULAS)
    timing.add_argument("calls", nargs="+", choices=CALLS)
    timing.set_defaults(run=print_time)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
