"""Models for log σ, against gaulss and nlme, and the default Huber fit under unequal noise."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsmooth as js

REFERENCE = Path(__file__).parents[1] / "reference"
CASES = json.loads((REFERENCE / "dispersion.json").read_text())
TESTED_CASES = [name for name in CASES if name not in ("exp_bodyweight", "ident_orthodont_ml")]


def fit_case(name: str) -> tuple[js.Fit, pd.DataFrame]:
    case = CASES[name]
    data = pd.read_csv(REFERENCE / "data" / f"{case['data']}.csv")
    return js.fit(case["formula"], data, case["method"], dispersion=case["dispersion"]), data


def simulate_step_noise(seed: int, low_sd: float, row_count: int = 200) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=row_count)
    truth, sd = np.sin(2 * np.pi * x), np.where(x < 0.6, low_sd, 1)
    return pd.DataFrame({"x": x, "truth": truth, "y": truth + sd * rng.normal(size=row_count)})


@pytest.mark.parametrize("name", TESTED_CASES)
def test_fit_matches_r(name):
    (fit, data), case = fit_case(name), CASES[name]
    tolerance = 2e-3 * data[case["formula"].split()[0]].std()
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.fitted, case["fitted"], atol=tolerance)
    np.testing.assert_allclose(fit.predict_sigma(data), case["sigma"], atol=tolerance)
    if "loglik" in case:
        assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
        np.testing.assert_allclose(fit.se, case["se"], rtol=1e-4)
    else:
        np.testing.assert_allclose(fit.interval(data).se, case["fitted_se"], rtol=5e-3)


def test_group_sigmas_are_sample_standard_deviations():
    data = simulate_step_noise(0, 0.1).assign(group=lambda frame: frame.x < 0.6)
    data["copy"] = data.group.astype(float)
    data.loc[5, "copy"] = np.nan
    with pytest.warns(UserWarning, match="1 "):
        fit = js.fit("y ~ group", data, dispersion="~ copy")
    expected = data.dropna().groupby("copy").y.std().to_numpy()
    np.testing.assert_allclose(
        fit.predict_sigma({"copy": [0, 1, np.nan]}), [*expected, np.nan], 1e-6
    )
    log_sigma = fit.dispersion_coef.estimate.cumsum()
    np.testing.assert_allclose(np.exp(log_sigma), expected, 1e-6)


def test_prediction_interval_and_summary_follow_sigma():
    fit, _ = fit_case("gaulss_mcycle")
    new = {"times": [5.0, 30.0]}
    expected = np.hypot(fit.interval(new).se, fit.predict_sigma(new) / 2)
    np.testing.assert_allclose(fit.interval(new, "prediction", weights=4).se, expected)
    assert "Smooth terms of log σ" in str(fit.summary())
    np.testing.assert_allclose(fit.plot("sigma").lines[-1].get_ydata(), fit.predict_sigma())


@pytest.mark.parametrize("options", [{"dispersion": "~ s(x)"}, {"family": "huber"}])
def test_fit_is_equivariant_and_can_be_saved(options):
    data = simulate_step_noise(1, 0.1)
    fit = js.fit("y ~ s(x)", data, **options)
    scaled = data.assign(y=1e9 * data.y, x=1e-9 * data.x)
    other = js.fit("y ~ s(x)", scaled, **options)
    np.testing.assert_allclose(other.fitted / 1e9, fit.fitted, atol=1e-5)
    loaded = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(loaded.predict_sigma(data), fit.predict_sigma(data))
    np.testing.assert_allclose(loaded.refit(data).fitted, fit.fitted, atol=1e-9)


def test_offset_of_log_sigma_acts_as_weights():
    data = simulate_step_noise(2, 0.3).assign(w=lambda frame: 1 + 9 * frame.x**2)
    weighted = js.fit("y ~ x", data, weights="w", dispersion="~ x")
    shifted = js.fit("y ~ x", data, dispersion="~ x + offset(-log(w) / 2)")
    np.testing.assert_allclose(shifted.fitted, weighted.fitted, atol=1e-7)
    np.testing.assert_allclose(
        shifted.predict_sigma(), weighted.predict_sigma() / data.w**0.5, 1e-6
    )


def test_gradient_matches_finite_differences():
    data = simulate_step_noise(3, 0.3, 60)
    direction = np.random.default_rng(0).normal(size=len(data))
    with jax.enable_x64():
        spec = js.specify("y ~ s(x, k=6)", data, dispersion="~ s(x, k=5)")

        def evaluate(step):
            result = spec.solve({"y": data.y.to_numpy() + step * direction})
            return result.fitted[0] + result.predict_sigma()[1]

        expected = float(evaluate(1e-4) - evaluate(-1e-4)) / 2e-4
        assert float(jax.jvp(evaluate, (0.0,), (1.0,))[1]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("low_sd", [0.1, 0.02])
def test_huber_smooth_is_accurate_under_unequal_noise(low_sd):
    frames = []
    for seed in range(12):
        data = simulate_step_noise(seed, low_sd)
        interval = js.fit("y ~ s(x)", data, family="huber").interval(data)
        data["huber"] = (interval.estimate - data.truth) ** 2
        data["gaussian"] = (js.fit("y ~ s(x)", data).fitted - data.truth) ** 2
        frames.append(data.assign(covered=data.truth.between(interval.lower, interval.upper)))
    results = pd.concat(frames)
    assert results.huber.mean() <= 1.1 * results.gaussian.mean()
    assert (results.groupby(results.x < 0.6).covered.mean() >= 0.9).all()


def test_huber_scale_is_constant_under_constant_noise_with_outliers():
    data = simulate_step_noise(4, 1.0)
    data.loc[::10, "y"] += 30
    fit = js.fit("y ~ s(x)", data, family="huber")
    np.testing.assert_array_equal(fit.predict_sigma(), fit.sigma)


def test_saved_huber_fit_of_format_1_keeps_a_constant_scale():
    data = simulate_step_noise(5, 0.1)
    state = js.fit("y ~ s(x)", data, family="huber")._dump_state()
    del state["log_sigma"]
    refit = js.Fit._load_state(state).refit(data)
    np.testing.assert_array_equal(refit.predict_sigma(), refit.sigma)


def test_parametric_huber_fit_has_sandwich_standard_errors():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=400)
    y = x + x * rng.normal(size=400)
    fit = js.fit("y ~ x", {"x": x, "y": y}, family="huber")
    design, u = np.c_[np.ones(400), x], fit.residuals.to_numpy() / fit.sigma
    leverage = np.sum(np.linalg.qr(design)[0] ** 2, axis=1)
    scores = design.T * fit.sigma * u.clip(-1.5, 1.5) / (1 - leverage)
    influence = np.linalg.solve(design.T * (np.abs(u) <= 1.5) @ design, scores)
    np.testing.assert_allclose(fit.se, np.linalg.norm(influence, axis=1), rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dispersion": "y ~ x"}, "without a response"),
        ({"dispersion": "~ (1 | x)"}, "no random term"),
        ({"dispersion": "~ 0 + x"}, "needs its intercept"),
        ({"dispersion": "~ abs(y)"}, "reads the response"),
        ({"dispersion": "~ x", "family": "poisson"}, "additive errors"),
        ({"dispersion": "~ x", "correlation": "ar1(x)"}, "correlation="),
    ],
)
def test_invalid_dispersion_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        js.fit("y ~ x", simulate_step_noise(0, 0.1), **options)


@pytest.mark.parametrize("options", [{"dispersion": "~ s(x)"}, {"family": "huber"}])
@pytest.mark.parametrize("slope", [0.0, 2.0])
def test_exact_line_is_recovered(options, slope):
    data = simulate_step_noise(0, 1.0).assign(y=lambda frame: 1 + slope * frame.x)
    fit = js.fit("y ~ s(x)", data, **options)
    np.testing.assert_allclose(fit.fitted, data.y, atol=1e-8)
    np.testing.assert_allclose(fit.predict_sigma(), 0, atol=1e-6)
