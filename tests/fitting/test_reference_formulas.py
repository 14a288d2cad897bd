"""Formulas mean what they do in R. `reference/formulas.R` writes the expected values."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsmooth as js
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "formulas.json").read_text())
COUNTS_FORMULA = "cbind(incidence, size - incidence) ~ C(period)"


@pytest.fixture
def data():
    cells = itertools.product(range(6), (-1, 1), range(2), range(3), range(2), range(3))
    _, sign, flag, o, g, f = np.array(list(cells)).T
    i = np.arange(1.0, len(f) + 1)
    return pd.DataFrame(
        {
            "y": np.sin(i**2),
            "x": np.cos(2 * i**2),
            "f": pd.Categorical(f),
            "flag": flag == 1,
            "z": sign * (1.5 + np.sin(3 * i**2)),
            "g": pd.Categorical(g),
            "o": pd.Categorical(o, ordered=True),
        }
    )


def test_generated_formulas_span_the_column_space_of_model_matrix(data):
    assert len(REFERENCE["designs"]) >= 300
    y, mismatches = data["y"].to_numpy(), []
    for text, *expected in REFERENCE["designs"]:
        encoder, frame = Encoder.from_data(f"y ~ {text}", data)
        projection = np.linalg.qr(frame.fixed)[0].T @ y
        offset = 0.0 if frame.offset is None else frame.offset @ y
        actual = frame.fixed.shape[1], projection @ projection, offset
        if not np.allclose(actual, expected, rtol=1e-8, atol=1e-10):
            mismatches.append((text, actual, expected))
        restored = load_encoder(dump_encoder(encoder))
        assert_array_equal(restored.encode(data[:2]).fixed, frame.fixed[:2], err_msg=text)
    assert mismatches == []


def test_ordered_by_factor_gives_the_difference_smooths_of_gam(data):
    y, x, o = data["y"], data["x"], data["o"]
    data["response"] = y / 2 + np.sin(3 * x) + (o == 1) * x**2 + (o == 2) * np.cos(4 * x)
    fit = js.fit("response ~ o + s(x, k=6) + s(x, by=o, k=6)", data)
    expected, new = REFERENCE["difference_smooth"], data[::31].astype({"o": int})
    assert list(fit.lam.index) == ["s(x)", "s(x):o[1]", "s(x):o[2]"]
    assert_allclose(fit.edf, expected["edf"], rtol=1e-4)
    assert_allclose(fit.predict(new), expected["predict"], atol=1e-4)
    assert_allclose(fit.interval(new)["se"], expected["se"], rtol=1e-3)
    assert_array_equal(fit.interval(new, term="s(x):o")["estimate"] == 0, new["o"] == 0)


def test_double_bar_with_a_factor_matches_lmer_on_indicator_columns(data):
    data["group"] = group = np.arange(len(data)) // 18
    slopes = (data["f"] == 1) * np.cos(7 * group) + (data["f"] == 2) * 2 * np.sin(group**2)
    data["grouped"] = data["y"] + np.sin(5 * group) + slopes
    fit = js.fit("grouped ~ f + (1 + f || group)", data)
    expected = REFERENCE["uncorrelated"]
    assert_allclose(fit.loglik, expected["loglik"], rtol=1e-7)
    assert_allclose(fit.variance_components(level=None)["estimate"], expected["sd"], rtol=1e-3)
    assert list(fit.blup("group")) == ["Intercept", "f[T.1]", "f[T.2]"]
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data[:5]), fit.fitted[:5])


def test_cbind_response_matches_glm_through_refit_bootstrap_and_save(tmp_path):
    cbpp, expected = js.datasets.load("cbpp"), REFERENCE["counts"]
    zero_trials = cbpp[:2].assign(incidence=0, size=0, period=[1, 9])
    fit = js.fit(COUNTS_FORMULA, pd.concat([zero_trials, cbpp]), family="binomial")
    assert_allclose(fit.coef, expected["coef"], rtol=1e-6)
    assert_allclose(fit.se, expected["se"], rtol=1e-4)
    assert_allclose(fit.aic, expected["aic"], rtol=1e-8)
    assert_allclose(fit.predict({"period": [1]}, scale="link"), expected["coef"][0], rtol=1e-6)

    fit.save(tmp_path / "fit")
    doubled_counts = cbpp.assign(incidence=2 * cbpp["incidence"], size=2 * cbpp["size"])
    doubled = js.load(tmp_path / "fit").refit(doubled_counts)
    assert_allclose(doubled.se, fit.se / np.sqrt(2), rtol=1e-6)

    boot = fit.bootstrap(4)
    replicate = fit.refit(boot.sample(1))
    assert_allclose(replicate.coef, boot.coef.iloc[1], rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(replicate)).se, replicate.se)
