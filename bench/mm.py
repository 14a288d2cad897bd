"""Row W, MM regression against `robustbase::lmrob`, and the coverage of its intervals.

python -m bench.mm [--data-sets 300]    prints the coverage of 95% intervals on small data
"""

import argparse

import numpy as np
import pandas as pd

import jaxsmooth as js
from bench import data
from bench.job import Job, Timing
from bench.ours import time_resampling
from bench.row_types import Peer, Row

PREDICTOR_COUNT = 3


def time_bootstrap(job: Job) -> Timing:
    fit = js.ridge(job.formula, job.data, k=0, estimator="mm")
    return time_resampling(job, fit, lambda boot: boot.predict(job.check_data))


ROWS = (
    Row(
        "W",
        "2,000 pairs resamples of MM regression; n = 500, p = 10, 10% outliers",
        "mm:time_bootstrap",
        data.TEN_PREDICTORS,
        data.generate_collinear,
        (Peer("robustbase::lmrob", "R:lmrob"),),
        {"scheme": "pairs", "replicates": 2000},
        speedup=10,
    ),
)


def generate_contaminated(n: int, bad_fraction: float, seed: int) -> pd.DataFrame:
    """Every slope is 1. The first rows are bad leverage rows, shifted in `x0` and in `y`."""
    rng, is_bad = np.random.default_rng(seed), np.arange(n) < bad_fraction * n
    X = rng.normal(size=(n, PREDICTOR_COUNT))
    y = X.sum(axis=1) + rng.normal(size=n) - 30 * is_bad
    X[:, 0] += 10 * is_bad
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def measure_coverage(n: int, bad_fraction: float, data_set_count: int) -> dict[str, float]:
    """The fractions of the slopes, and of new responses, that their 95% intervals cover."""
    results = []
    for seed in range(data_set_count):
        fit = js.ridge("y ~ .", generate_contaminated(n, bad_fraction, seed), estimator="mm")
        new = generate_contaminated(50, 0, data_set_count + seed)
        cases = (fit.interval()[1:], 1), (fit.interval(new, "prediction"), new["y"])
        results.append([((t["lower"] < true) & (true < t["upper"])).mean() for t, true in cases])
    slopes, responses = np.mean(results, axis=0)
    return {"n": n, "bad_fraction": bad_fraction, "slopes": slopes, "responses": responses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=300)
    count = parser.parse_args().data_sets
    cases = [(n, bad_fraction) for n in (20, 50, 100) for bad_fraction in (0, 0.2)]
    print(pd.DataFrame(measure_coverage(*case, count) for case in cases).round(3).to_string())


if __name__ == "__main__":
    main()
