"""Compare the REML log-likelihood of random-slope models with lmer's, on data with local optima.

    python -m bench.random_slopes [--data-sets 2000] [--seed 0]

The covariates are skewed and differ between groups, and the errors have heavy tails.
"""

import argparse
import subprocess
from io import StringIO

import numpy as np
import pandas as pd

import jaxsmooth as js

TOLERANCE = 1e-3
FORMULAS = ["y ~ x + (x | g)"] * 6 + ["y ~ x + (x || g)", "y ~ x + z + (x + z | g)"]
R_SCRIPT = """
suppressMessages(library(lme4))
data <- read.csv("stdin")
for (rows in split(data, data$data_set)) {
  fit <- suppressMessages(suppressWarnings(lmer(as.formula(rows$formula[1]), rows)))
  cat(sprintf("%.8f\\n", logLik(fit)))
}
"""


def generate_data_set(rng: np.random.Generator) -> pd.DataFrame:
    group_count = rng.choice([6, 9, 14])
    group = np.repeat(np.arange(group_count), rng.integers(4, 10, group_count))
    row_count = len(group)
    x = rng.lognormal(0, rng.uniform(0.5, 1.5), row_count)
    x *= rng.lognormal(0, rng.uniform(0, 1.2), group_count)[group]
    x *= group >= rng.choice([0, 0, 3])  # untreated groups
    z = rng.exponential(size=row_count)
    effects = rng.standard_t(4, (2, group_count)) * rng.choice([0, 0.1, 0.5, 2], (2, 1))
    y = effects[0, group] + effects[1, group] * x + rng.standard_t(rng.choice([2, 3, 5]), row_count)
    return pd.DataFrame({"g": group, "x": x, "z": z, "y": y, "formula": rng.choice(FORMULAS)})


def compute_lmer_logliks(data_sets: list[pd.DataFrame]) -> np.ndarray:
    table = pd.concat(dict(enumerate(data_sets)), names=["data_set", "row"]).to_csv()
    output = subprocess.check_output(["Rscript", "-e", R_SCRIPT], input=table, text=True)
    return np.loadtxt(StringIO(output), ndmin=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    data_sets = [generate_data_set(rng) for _ in range(options.data_sets)]
    logliks = [js.fit(data["formula"][0], data).loglik for data in data_sets]
    gain = logliks - compute_lmer_logliks(data_sets)
    print(
        f"Of {len(gain):,} log-likelihoods, {np.sum(gain > TOLERANCE)} are more than {TOLERANCE} "
        f"above lmer's and {np.sum(gain < -TOLERANCE)} below it; the minimum difference is "
        f"{gain.min():.2g}."
    )


if __name__ == "__main__":
    main()
