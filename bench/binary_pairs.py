"""The bias and coverage of a slope in 250 binary pairs:  python -m bench.binary_pairs"""

import numpy as np
import pandas as pd

import jaxsmooth as js

PAIR_COUNT, DATA_SET_COUNT = 250, 1000
SLOPE, GROUP_SD = 1.0, 2.0


def simulate_fit(seed: int) -> dict[str, float]:
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(PAIR_COUNT), 2)
    x = rng.normal(size=len(g))
    eta = SLOPE * x + rng.normal(0, GROUP_SD, PAIR_COUNT)[g]
    data = pd.DataFrame({"x": x, "g": g, "y": rng.logistic(size=len(g)) < eta})
    fit = js.fit("y ~ x + (1 | g)", data, family="binomial")
    estimate, _, lower, upper = fit.interval().loc["x"]
    return {
        "slope": estimate,
        "coverage": lower < SLOPE < upper,
        "quadrature": fit.quadrature_points != 1,
        "converged": fit.status == "converged",
    }


if __name__ == "__main__":
    print(pd.DataFrame(map(simulate_fit, range(DATA_SET_COUNT))).astype(float).agg(["mean", "sem"]))
