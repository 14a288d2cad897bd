"""Compare the REML log-likelihoods of large mixed models with lmer's.

python -m bench.large_likelihoods [name ...]
"""

import subprocess
import sys

import numpy as np
import pandas as pd

import jaxsmooth as js
from bench import structured
from bench.job import time_call

R_SCRIPT = """
data <- read.csv("stdin")
seconds <- system.time(fit <- lme4::lmer(as.formula(commandArgs(TRUE)), data))[["elapsed"]]
cat(sprintf("%.8f %.2f", logLik(fit), seconds))
"""


def generate_six_effects(group_count: int = 100, group_size: int = 20) -> pd.DataFrame:
    """Six correlated effects for each group, so that their covariance has 21 parameters."""
    rng = np.random.default_rng(0)
    g, x = (
        np.repeat(np.arange(group_count), group_size),
        rng.normal(size=(group_count * group_size, 5)),
    )
    effects = rng.normal(size=(group_count, 6)) @ (np.eye(6) + rng.normal(0, 0.3, (6, 6)))
    y = effects[g, 0] + np.sum(effects[g, 1:] * x, axis=1) + rng.normal(size=len(g))
    return pd.DataFrame(x, columns=list("abcde")).assign(g=g, y=y)


MODELS = {
    "InstEval": (structured.THREE_FACTORS, structured.load_insteval),
    "Chem97": (structured.TWO_FACTORS, structured.load_chem97),
    "covariance": ("y ~ a + (a + b + c + d + e | g)", generate_six_effects),
    "crossed": (structured.TWO_FACTORS, structured.generate_crossed),
    "nested": (structured.TWO_FACTORS, structured.generate_nested),
    "wide": (structured.TWO_FACTORS, lambda: structured.generate_crossed(100_000, (8000, 4000))),
}


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        formula, load_data = MODELS[name]
        data = load_data()
        seconds, fit = time_call(lambda: js.fit(formula, data))  # noqa: B023
        print(f"{name}: {fit.loglik:.6f} in {seconds:.1f} s, compilation included", flush=True)
        command = ["Rscript", "-e", R_SCRIPT, formula]
        output = subprocess.check_output(command, input=data.to_csv(), text=True)
        loglik, seconds = map(float, output.split())
        print(f"  lmer: {loglik:.6f} in {seconds:.1f} s; difference {fit.loglik - loglik:.1e}")


if __name__ == "__main__":
    main()
