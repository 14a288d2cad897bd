"""Variance parameters that the data cannot identify, and binomial responses without trials."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.data_checks import check_data
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.sklearn import AdditiveRegressor


def make_visits(subject_count):
    """Four shuffled rows per subject, and two per pair."""
    rng, row = np.random.default_rng(0), np.arange(4 * subject_count)
    data = pd.DataFrame({"row": row, "id": row // 4, "pair": row // 2, "visit": row % 2})
    return data.assign(
        site=data["id"] % 5,
        label=data["id"].map("s{}".format),
        time=data["visit"] * 86400.0 + 1.7e9,
        arm=data["id"] % 2,
        dose=data["id"] % 3,
        period=np.tile(list("abcd"), subject_count),
        irregular=np.where(row == 1, 2.0, data["visit"]),
        x=rng.uniform(size=len(row)),
        y=rng.normal(size=len(row)),
        count=rng.poisson(3, len(row)),
        event=rng.integers(2, size=len(row)),
    ).sample(frac=1, random_state=0)


def check_model(formula, data, family="gaussian", lam=None, weights=None):
    """Run the checks that precede a fit, which need no compilation."""
    settings = FitSettings.from_arguments("reml", family, None, lam, 1.5)
    encoder, frame = Encoder.from_data(formula, data, weights, response=settings.response_kind)
    builder = ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))
    check_data(builder, settings)
    return builder


@pytest.fixture(scope="module", params=[15, 400], ids=["all rows", "subset first"])
def visits(request):
    return make_visits(request.param)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ time + (time | pair)", "gaussian", r"time \| pair.*residual variance.*fewer"),
        ("y ~ s(x) + (visit | pair)", "huber", "residual variance"),
        ("y ~ (0 + period | id)", "gaussian", "residual variance"),
        ("y ~ (1 | id) + (1 | id:period)", "gaussian", "more rows than levels"),
        ("event ~ (visit | pair)", "binomial", "residual variance"),
        ("event ~ x + (1 | row)", "binomial", "residual variance"),
        ("y ~ C(site) + (1 | id) + (1 | site)", "gaussian", r"1 \| site.*fixed effects.*Remove"),
        ("count ~ C(site) + (1 | site)", "poisson", "fixed effects"),
        ("y ~ arm + (1 | arm)", "gaussian", "fixed effects"),
        ("y ~ s(x, by=C(site), k=4) + C(site) + (0 + x | site)", "gaussian", "fixed effects"),
        ("y ~ (1 | id) + (1 | label)", "gaussian", r"1 \| label.*of \(1 \| id\).*Remove one"),
        ("y ~ (1 | id) + (1 | site:id)", "gaussian", "Remove one"),
        ("y ~ (1 | id) + (x | id)", "gaussian", "Remove one"),
        ("y ~ arm + (arm | id)", "gaussian", "constant within groups"),
        ("count ~ (0 + C(arm) | id)", "poisson", r"\|\|"),
    ],
)
def test_unidentified_variances_raise(visits, formula, family, message):
    with pytest.raises(ValueError, match=message):
        js.fit(formula, visits, family=family)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ (visit || pair)", {}),
        ("y ~ (irregular | pair)", {}),
        ("y ~ (time | id)", {}),
        ("y ~ dose + (dose | id)", {}),
        ("y ~ arm + (arm || id)", {}),
        ("y ~ 0 + x + (1 | site/id/pair)", {}),
        ("y ~ C(site) + s(x) + (x | id) + (1 | period)", {}),
        ("y ~ C(site) + (0 + x | site)", {}),
        ("y ~ C(site) + (1 | site)", {"lam": 2.0}),
        ("count ~ x + (1 | row)", {"family": "poisson"}),
        ("count ~ (visit | pair)", {"family": "negbin"}),
        ("event ~ (1 | pair)", {"family": "binomial"}),
        ("I(count / (count + 2)) ~ (1 | row)", {"family": "binomial", "weights": "trials"}),
        ("y ~ (x | id)", {"weights": "precision"}),
    ],
)
def test_identified_variances_are_accepted(visits, formula, options):
    data = visits.assign(trials=visits["count"] + 2, precision=10 ** (17 * visits["x"] - 6))
    assert check_model(formula, data, **options).random.terms


@pytest.mark.parametrize("weights", [None, "trials"])
def test_proportions_need_consistent_trials(weights):
    data = {"x": [1, 2, 3, 4], "y": [0, 1, 0.25, 0.5], "trials": [3, 3, 3, 4]}
    if weights is None:
        with pytest.raises(ValueError, match=r"0\.25.*weights.*cbind"):
            js.fit("y ~ x", data, family="binomial")
    else:
        with pytest.warns(UserWarning, match=r"0\.75.*not an integer"):
            check_model("y ~ x", data, "binomial", weights=weights)


@pytest.mark.parametrize(
    ("y", "weights"),
    [([0, 1, 0.33, 0.5], [2, 1, 3, 4]), ([0, 1, 0.25, 0.5], [0.3, 1.2, 4.4, 2.1])],
    ids=["rounded proportions", "fractional weights"],
)
def test_weighted_proportions_solve_the_score_equation(y, weights):
    with warnings.catch_warnings(action="error"):
        fit = js.fit("y ~ 1", {"y": y}, family="binomial", weights=weights)
    assert_allclose(fit.fitted, np.average(y, weights=weights), rtol=1e-7)


def test_sample_weight_supplies_the_trials():
    X, y, trials = np.arange(4.0)[:, None], [0, 1, 0.25, 0.5], [2, 1, 4, 6]
    model = AdditiveRegressor("1", family="binomial")
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(X, y)
    assert_allclose(model.fit(X, y, sample_weight=trials).predict(X), 5 / 13, rtol=1e-7)
