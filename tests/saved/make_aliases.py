"""Pickles objects whose classes have moved since format 1, with their outputs.

Run it with a release that writes format 1, and with `tests` on the module search path.
"""

import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxsmooth as js
from jaxsmooth.sklearn import AdditiveRegressor

DIRECTORY = Path(__file__).parent / "format-1" / "aliases"
NEW = pd.DataFrame({"x": [0.1, 0.5, 0.9]})


def compute_geometric_loglik(y, mean):
    return y * jnp.log(mean) - (y + 1) * jnp.log1p(mean)


def apply_log(mean):
    return jnp.log(mean)


def apply_exp(eta):
    return jnp.exp(eta)


OUTPUTS = {
    "custom-family": lambda fit: fit.interval(NEW).to_numpy().ravel(),
    "custom-family-regressor": lambda estimator: estimator.predict(NEW),
    "summary": lambda summary: summary.tables["Parametric coefficients"].to_numpy().ravel(),
    "influence": lambda influence: [*influence.se, *influence.curve_se, *influence.sigma],
    "collinearity": lambda result: [*result.vif, *result.eigenvalues, result.condition_number],
    "variance-test": lambda test: [test.statistic, test.p_value, *test.simulated],
}


def write_samples():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.random(40), "z": rng.random(40)})
    data["y"] = rng.geometric(1 / (1 + np.exp(2 * data["x"]))) - 1
    family = js.core.Family(compute_geometric_loglik, js.core.Link("log", apply_log, apply_exp))
    ridge, spline = js.ridge("y ~ x + z", data), js.fit("y ~ s(x, k=5)", data)
    samples = {
        "custom-family": js.fit("y ~ x", data, family=family),
        "custom-family-regressor": AdditiveRegressor("x", family=family).fit(
            data[["x"]], data["y"]
        ),
        "summary": spline.summary(),
        "influence": ridge.influence(data[:3]),
        "collinearity": ridge.collinearity(),
        "variance-test": spline.test_variance(simulations=10),
    }
    DIRECTORY.mkdir(exist_ok=True)
    for name, sample in samples.items():
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(sample))
    outputs = {name: list(map(float, OUTPUTS[name](sample))) for name, sample in samples.items()}
    (DIRECTORY / "outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    from saved import make_aliases  # so that the pickles do not refer to __main__

    make_aliases.write_samples()
