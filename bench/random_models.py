"""Compare the maximized REML log-likelihood with mgcv's and lme4's, on random models.

    python -m bench.random_models [--models 500] [--seed 0]

Exits with 1 if any fit has a lower log-likelihood and the status "converged" or "boundary".
"""

import argparse
import hashlib
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr
from tqdm import tqdm

import jaxsmooth as js
from bench.processes import BENCH_DIRECTORY, call_r
from bench.r_peers import to_mgcv_formula

TOLERANCE = 1e-4
LEVEL_COUNTS = {"f": 3, "g": 12, "h": 7}
# Few shapes and one bucket of n, since each shape is compiled once.
MODEL_TERMS = [
    "s(a, k=10)",
    's(a, k=20, bs="ps")',
    's(a, k=10, bs="cc") + b',
    "s(a, k=10) + s(b, k=10)",
    's(a, k=10, bs="ps") + s(b, k=10, bs="cc") + f',
    "s(a, k=10) + s(b, k=10) + s(c, k=10)",
    "s(a, k=8) + s(b, k=8) + s(c, k=8) + s(d, k=8)",
    "f + s(a, k=8, by=f)",
    "s(a, k=10) + s(b, k=10, by=c)",
    "te(a, b, k=5)",
    "te(a, b, k=4) + s(c, k=10)",
    "s(a, k=10) + (1 | g)",
    "s(a, k=10) + s(b, k=10) + (1 | g) + (1 | h)",
    "a + (1 | g)",
    "a + (a | g)",
    "a + f + (a || g)",
    "a + b + (a + b | g)",
    "a + (1 | g) + (1 | h)",
    "a + (1 | h/f)",
    "a + (a | g) + (1 | h)",
]


def draw_data(terms: str, rng: np.random.Generator) -> pd.DataFrame:
    """Skewed and correlated predictors, signals of varied frequency, and variances including 0."""
    n = int(rng.integers(140, 257))
    correlation = rng.choice([0, 0.5, 0.9])
    common = np.sqrt(correlation) * rng.normal(size=n)
    normal = common + np.sqrt(1 - correlation) * rng.normal(size=(4, n))
    x = dict(zip("abcd", ndtr(normal) ** rng.choice([1, 1, 2, 4], (4, 1)), strict=True))
    codes = {name: rng.permutation(n) % count for name, count in LEVEL_COUNTS.items()}
    codes["h:f"] = rng.permutation(n) % (LEVEL_COUNTS["h"] * LEVEL_COUNTS["f"])
    codes["h"], codes["f"] = np.divmod(codes["h:f"], LEVEL_COUNTS["f"])
    variables = set(re.findall(r"\b[a-h]\b", terms))

    def draw_amplitude() -> float:
        return rng.choice([0, 0, 0.1, 0.3, 1, 3, 10])

    def draw_curve(values: np.ndarray) -> np.ndarray:
        if "k=" not in terms or rng.random() < 0.25:
            return draw_amplitude() * values
        amplitude, frequency = draw_amplitude(), rng.choice([2, 6, 12, 25])
        return amplitude * np.sin(frequency * values + rng.uniform(0, 2 * np.pi))

    def draw_effects(name: str) -> np.ndarray:
        return draw_amplitude() * rng.normal(size=codes[name].max() + 1)[codes[name]]

    y = rng.normal(size=n)
    for name in sorted(variables):
        y += draw_curve(x[name]) if name in x else draw_effects(name)
    if "te(" in terms:
        y += draw_curve(x["a"] * x["b"])
    if "by=f" in terms:
        y += draw_curve(x["a"]) * (codes["f"] == 0)
    if "h/f" in terms:
        y += draw_effects("h:f")
    if "(a " in terms:
        slopes = draw_effects("g")
        y += slopes * (x["a"] + rng.choice([-1, 0, 1]))  # the shift correlates them with intercepts
    columns = x | {name: np.char.add(name, codes[name].astype(str)) for name in LEVEL_COUNTS}
    return pd.DataFrame({"y": y} | {name: columns[name] for name in sorted(variables)})


def compute_r_results(models: list[tuple[str, pd.DataFrame]]) -> list[dict]:
    """R's results, cached in the temporary directory under a hash of `models` and the script."""
    text = json.dumps(
        [
            {"formula": _to_r_formula(formula), "data": frame.to_dict("list")}
            for formula, frame in models
        ]
    )
    script = (BENCH_DIRECTORY / "random_models.R").read_text()
    digest = hashlib.sha256((text + script).encode()).hexdigest()
    cache_path = Path(tempfile.gettempdir(), f"jaxsmooth-random-models-{digest[:16]}.json")
    if not cache_path.exists():
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            call_r("random_models.R", file.name, cache_path)
    return json.loads(cache_path.read_text())


def _to_r_formula(formula: str) -> str:
    if "k=" in formula:
        return to_mgcv_formula(re.sub(r"\(1 \| (\w)\)", r's(\1, bs="re")', formula))
    return formula


def draw_models(count: int, seed: int) -> list[tuple[str, pd.DataFrame]]:
    """Model i depends on the seed and i alone."""
    model_terms = [MODEL_TERMS[i % len(MODEL_TERMS)] for i in range(count)]
    return [
        (f"y ~ {terms}", draw_data(terms, np.random.default_rng([seed, i])))
        for i, terms in enumerate(model_terms)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    models = draw_models(arguments.models, arguments.seed)
    warnings.simplefilter("ignore")  # each fit's status is recorded instead
    records = []
    for (formula, frame), r_result in zip(tqdm(models), compute_r_results(models), strict=True):
        fit = js.fit(formula, frame)
        is_rank_deficient = "lam" in r_result
        reference_loglik = (
            js.fit(formula, frame, lam=r_result["lam"]).loglik
            if is_rank_deficient
            else r_result["loglik"]
        )
        outcome = {
            "status": fit.status,
            "gain": fit.loglik - reference_loglik,
            "rank_deficient": is_rank_deficient,
        }
        records.append({"formula": formula} | outcome)

    results = pd.DataFrame(records)
    gain = results["gain"]
    outcome = np.select([gain > TOLERANCE, gain >= -TOLERANCE], ["better", "same"], "worse")
    print(pd.crosstab(results["status"], outcome, colnames=["against R"], margins=True))
    print(
        f"In {results['rank_deficient'].sum()}, mgcv lost a penalty's rank to rounding, so the "
        "reference is our criterion at its λ."
    )
    worse = results[outcome == "worse"]
    unreported_count = worse["status"].isin(["converged", "boundary"]).sum()
    if len(worse):
        print(worse.to_string())
    print(f"{unreported_count} of {len(results)} converged but are over {TOLERANCE:g} below R's.")
    sys.exit(1 if unreported_count else 0)


if __name__ == "__main__":
    main()
