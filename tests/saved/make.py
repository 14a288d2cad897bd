"""Saves a result of each kind in the current format, with its outputs.

Run it once for each new format:  python tests/saved/make.py
To add a sample of an older format, run it with that release of jaxsmooth. Existing files are kept.
"""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

import jaxsmooth as js
from jaxsmooth.serialization.schema import FORMAT
from jaxsmooth.sklearn import AdditiveClassifier, AdditiveRegressor, RidgeRegressor

FEATURES = ["x", "z", "flag"]


def make_data():
    rng, n = np.random.default_rng(0), 120
    x, z, g = *rng.random((2, n)), np.arange(n) % 10
    eta = np.sin(5 * x) + z + rng.normal(0, 0.5, (2, 10))[:, g].T @ [1, 0.5] * (1 + z)
    columns = {"x": x, "z": z, "g": g, "f": rng.choice(["a", "b"], n), "w": rng.uniform(1, 2, n)}
    columns |= {"day": pd.date_range("2020-01-01", periods=n), "y": rng.normal(eta, 0.3)}
    columns |= {"count": rng.poisson(np.exp(eta)), "flag": rng.random(n) < 0.5}
    columns["dose"] = pd.Categorical.from_codes(rng.integers(0, 3, n), ["lo", "mid", "hi"], True)
    columns["yes"] = rng.binomial(8, 1 / (1 + np.exp(-eta)))
    return pd.DataFrame(columns)


def fit_basic_samples():
    data = make_data()
    spline = js.fit("accel ~ s(times, k=20)", js.datasets.load("mcycle"))
    ridge = js.ridge("y ~ poly(x, 2) + z + f", data, estimator="silvapulle")

    def run_trial(key, noise):
        return {"estimate": 1 + noise * jax.random.normal(key), "se": noise}

    return {
        "spline": spline,
        "mixed": js.fit(
            'y ~ f + s(x, by=f, k=6) + s(day, bs="trunc", k=5) + (1 + z | g)', data, weights="w"
        ),
        "counts": js.fit("count ~ te(x, z, k=4) + offset(log(w))", data, family="poisson"),
        "ridge": ridge,
        "bootstrap": spline.bootstrap(20),
        "jackknife": ridge.jackknife(cluster=data["g"]),
        "study": js.simulate(run_trial, 10, grid={"noise": [0.5, 1.0]}),
    }


def fit_formula_samples():
    """Bootstraps and estimators whose formulas resolve differently in formats 1 and 2."""
    data = make_data()
    weights, trials = data["w"].to_numpy(), np.full(len(data), 8)
    contrasts = "C(dose, contr.poly) + C(f, contr.sum) * poly(x, 2) + scale(z, center=False)"
    fits = {
        "dot": js.ridge("y ~ . + offset(z)", data[["y", "x", "z", "f"]], weights=weights),
        "contrasts": js.ridge(f"y ~ {contrasts} + center(w) + poly(count, 2, raw=True)", data),
        "parentheses": js.fit("y ~ (z - 1) + (1 + x):f", data),
        "marginality": js.fit("y ~ x:z + x:dose", data),
        "booleans": js.fit("y ~ 0 + flag + x:flag + I(z > 0.5):w + z + w:x", data, weights=weights),
        "ordered": js.fit("y ~ dose + s(x, by=dose, k=4)", data),
        "uncorrelated": js.fit("y ~ f + (1 + f || g)", data),
        "binomial": js.fit("I(yes / 8) ~ x:flag", data, family="binomial", weights=trials),
    }
    if FORMAT >= 2:
        fits["cbind"] = js.fit("cbind(yes, 8 - yes) ~ x:flag", data, family="binomial")
    X = data[FEATURES]
    return {name: fit.bootstrap(4) for name, fit in fits.items()} | {
        "regressor": AdditiveRegressor("(z - 1) + (1 + x):flag + z:flag").fit(X, data["y"]),
        "classifier": AdditiveClassifier("x:flag").fit(X, data["y"] > 1),
        "ridge-regressor": RidgeRegressor().fit(X, data["y"]),
    }


def fit_estimator_samples():
    """Fits whose default estimator changed in format 2, and the models that it added."""
    data = make_data().assign(visit=np.arange(120) // 10)
    noisy = data.assign(y=data["y"] * np.where(data["x"] > 0.6, 8, 1))
    samples = {
        "poisson-mixed": js.fit("count ~ x + (1 | g)", data, family="poisson"),
        "huber": js.fit("y ~ s(x, k=6)", noisy, family="huber"),
    }
    if FORMAT == 1:
        return samples
    kinship = {"g": pd.DataFrame(np.eye(10) + 0.5)}
    line = js.fit("y ~ x", data)
    return samples | {
        "related": js.fit(
            "y ~ x + (1 | g)", data, covariances=kinship, correlation="ar1(visit | g)"
        ),
        "smooth-types": js.fit('y ~ s(x, z, k=8) + s(w, k=5, constraint="increasing")', data),
        "subject-curves": js.fit('y ~ ns(z, 3) + s(x, g, bs="fs", k=4)', data),
        "dispersion": js.fit("y ~ x", noisy, dispersion="~ s(x, k=5)"),
        "quantile": js.fit("y ~ s(x, k=6)", data, family="quantile", quantile=0.8),
        "mm": js.ridge("y ~ x + z", data, estimator="mm"),
        "cross-validation": line.cross_validate(3),
        "many-fits": js.fit_many("~ x", data, responses=data[["y", "count"]]),
    }


def compute_outputs(result):
    """Compute the outputs that a loaded result must reproduce."""
    if isinstance(result, BaseEstimator):
        predict = getattr(result, "predict_proba", result.predict)
        return {"predict": predict(make_data()[FEATURES][::20]), "edf": result.edf_}
    if isinstance(result, js.Study):
        return {"frame": result.frame["estimate"], "rmse": result.performance(1.0)["rmse"]}
    if type(result).__name__ == "CrossValidation":
        return {"predictions": result.predictions}
    if type(result).__name__ == "ManyFits":
        return {"p_value": result.p_value, "predict": result.predict(make_data()[::20])}
    fit = getattr(result, "fit", result)
    new = (js.datasets.load("mcycle") if "times" in fit.formula else make_data())[::20]
    outputs = {"coef": result.coef, "edf": result.edf, "predict": result.predict(new)}
    if isinstance(result, js.Jackknife):
        return outputs | {"se": result.se}
    if isinstance(result, js.Bootstrap):
        sample = result.sample(3)
        outputs["sample"] = sample.get("accel", sample.select_dtypes("number")[::10])
    return outputs | {"se": result.interval(new)["se"]}


def write_samples(samples, directory):
    directory.mkdir(exist_ok=True)
    for name, result in samples.items():
        if not (path := directory / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(result))
        if not (path := directory / f"{name}.json").exists():
            outputs = {
                key: np.asarray(values).tolist() for key, values in compute_outputs(result).items()
            }
            path.write_text(json.dumps(outputs) + "\n")
            if not isinstance(result, BaseEstimator):
                result.save(directory / f"{name}.jaxsmooth")


if __name__ == "__main__":
    for fit_samples in (fit_formula_samples, fit_basic_samples, fit_estimator_samples):
        write_samples(fit_samples(), Path(__file__).parent / f"format-{FORMAT}")
