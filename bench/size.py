"""The size of a mixed model's test in a batched study: python -m bench.size [data sets]."""

import argparse

import jax
import numpy as np
import pandas as pd

import jaxsmooth as js

GROUP_COUNT, GROUP_SIZE = 8, 6
SLOPE_DEVIATIONS = [0.1, 0.3, 1.0]


def measure_size(data_set_count: int, slope_deviations: list[float]) -> pd.DataFrame:
    """The fractions of true nulls that the 5% test of the slope and a Wald z test reject."""
    times, groups = np.meshgrid(np.arange(float(GROUP_SIZE)), np.arange(GROUP_COUNT))
    spec = js.specify("y ~ t + (1 + t | id)", {"t": times.ravel(), "id": groups.ravel()})

    def run_trial(key: jax.Array, slope_sd: jax.Array) -> dict[str, jax.Array]:
        result = spec.solve({"y": spec.simulate(key, sd=[1.0, slope_sd], sigma=1.0)})
        return {
            "test": result.test_terms()["t"] < 0.05,
            "wald_z": abs(result.coef[1]) > 1.959964 * result.se[1],
            "failed": result.status >= js.core.Status.NOT_CONVERGED,
        }

    study = js.simulate(run_trial, data_set_count, grid={"slope_sd": slope_deviations})
    return study.frame.groupby("slope_sd")[["test", "wald_z", "failed"]].mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_set_count", type=int, nargs="?", default=100_000)
    parser.add_argument("--slope-sd", type=float, nargs="+", default=SLOPE_DEVIATIONS)
    arguments = parser.parse_args()
    print(measure_size(arguments.data_set_count, arguments.slope_sd))
