"""Coverage of 95% intervals with AR(1) errors, on small data:  python -m bench.autocorrelation"""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxsmooth as js

DATA_SET_COUNT = 1000
CORRELATION = 0.6


def measure_coverage(formula: str, series_count: int, length: int) -> pd.Series:
    """Each coefficient's coverage, when `dose` is constant within series and `t` has gaps."""
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.integers(1, 3, (series_count, length)), axis=1)
    series = np.repeat(np.arange(series_count), length)
    data = pd.DataFrame({"id": series, "t": times.ravel(), "dose": series % 2})
    spec = js.specify(formula, data, correlation="ar1(t | id)")

    def run_trial(key):
        y = spec.simulate(key, residual_correlation=CORRELATION)
        result = spec.solve({"y": y})
        interval = result.interval()
        is_covered = (interval.lower < 0) & (interval.upper > 0)
        outputs = dict(zip(spec.coef_names, is_covered, strict=True))
        return outputs | {
            "rho": result.residual_correlation,
            "failed": jnp.float64(result.status > 1),
        }

    return js.simulate(run_trial, DATA_SET_COUNT).frame.mean(numeric_only=True)


if __name__ == "__main__":
    for case in [("y ~ t", 1, 50), ("y ~ t + dose", 8, 6), ("y ~ t + dose + (1 | id)", 10, 8)]:
        print(case, measure_coverage(*case).round(3).to_dict())
