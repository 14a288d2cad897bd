"""`js.fit_many` against separate fits and SciPy's closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxsmooth as js

ROW_COUNT = 90


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(0)
    columns = {"t": generator.uniform(size=ROW_COUNT), "w": generator.uniform(1, 3, ROW_COUNT)}
    columns |= {"f": np.tile(list("abc"), 30), "id": np.repeat(np.arange(15), 6)}
    return pd.DataFrame(columns, generator.permutation(ROW_COUNT) + 100)


@pytest.fixture(scope="module")
def responses(data):
    generator = np.random.default_rng(1)
    values = np.outer(np.sin(5 * data["t"]), [1, 0.3, 2, 1]) + generator.normal(size=(ROW_COUNT, 4))
    values += generator.normal(size=(15, 4))[data["id"]]
    return pd.DataFrame(values, data.index, ["first", "gene 2", "third", 4])


@pytest.fixture(scope="module")
def smooth_fits(data, responses):
    return js.fit_many("~ s(t, k=8)", data, responses=responses.iloc[::-1])


@pytest.fixture(scope="module")
def sites():
    generator, site = np.random.default_rng(2), np.repeat(list("pqrs"), [30, 75, 140, 2])
    x = generator.uniform(size=len(site))
    columns = {"site": site, "x": x, "y": np.sin(6 * x) + generator.normal(0, 0.5, len(x))}
    return pd.DataFrame(columns | {"w": 1 + x}).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def site_fits(sites):
    with pytest.warns(RuntimeWarning, match=r"1 of 4 fits failed \(1 invalid-input\).*\['s'\]"):
        return js.fit_many("y ~ s(x)", sites, by="site", weights=sites["w"].to_numpy())


def assert_row_equals_fit(fits, label, fit, new):
    tolerances = {"rtol": 1e-4, "atol": 1e-6}
    for name in ("coef", "se"):
        row = getattr(fits, name).loc[[label]].iloc[0].dropna()
        pd.testing.assert_series_equal(row, getattr(fit, name), check_names=False, **tolerances)
    for name in ("edf", "sigma", "loglik"):
        assert getattr(fits, name)[label] == pytest.approx(getattr(fit, name), rel=1e-5)
    p_values = fits.p_value.loc[label, fit.terms.index]
    np.testing.assert_allclose(p_values, fit.terms["p_value"], rtol=1e-3)
    np.testing.assert_allclose(fits.predict(new).loc[label], fit.predict(new), **tolerances)
    assert fits.status[label] == fit.status


def test_each_response_equals_a_separate_fit(smooth_fits, data, responses):
    for label in responses:
        fit = js.fit("y ~ s(t, k=8)", data.assign(y=responses[label]))
        assert_row_equals_fit(smooth_fits, label, fit, data)
        np.testing.assert_allclose(smooth_fits[label].fitted, fit.fitted)
    assert smooth_fits["gene 2"].formula == "`gene 2` ~ s(t, k=8)"
    assert list(smooth_fits) == list(responses) and len(smooth_fits) == 4
    with pytest.raises(KeyError, match="no fit 'fifth'"):
        smooth_fits["fifth"]


def test_missing_responses_equal_refits_of_a_mixed_model(data, responses):
    is_missing = np.random.default_rng(3).uniform(size=responses.shape) < [0, 0.2, 0.1, 0]
    is_missing[data["id"] == 3, 2] = True
    incomplete = responses.mask(is_missing)
    incomplete[4] = incomplete[4].where(~data["id"].duplicated())  # one row a group
    incomplete["noiseless"] = data["id"]
    with pytest.warns(RuntimeWarning, match=r"2 of 5 fits failed \(2 invalid-input\)"):
        fits = js.fit_many("~ f + s(t, k=8) + (1 | id)", data, responses=incomplete, weights="w")
    full = js.fit("y ~ f + s(t, k=8) + (1 | id)", data.assign(y=responses["first"]), weights="w")
    for label in responses.columns[:3]:
        fit = full.refit(data.assign(y=incomplete[label]).dropna())
        assert_row_equals_fit(fits, label, fit, data)
        assert fits[label].loglik == pytest.approx(fit.loglik)
        expected = fit.variance_components(None)["estimate"]
        np.testing.assert_allclose(fits.components.loc[label], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="not identifiable"):
        fits[4]


@pytest.mark.parametrize("min_shared_work", [0, np.inf])
def test_failures_leave_the_other_analyses_of_variance_intact(
    data, responses, monkeypatch, min_shared_work
):
    monkeypatch.setattr(
        "jaxsmooth.resampling.many_fits.by_response.MIN_SHARED_WORK", min_shared_work
    )
    y = responses["first"]
    columns = {"empty": y * np.nan, "complete": y, "infinite": y.mask(y > 1, np.inf)}
    columns |= {"no level": y.mask(data["f"] == "b"), "partial": y.mask(y > 1).astype("Float64")}
    with pytest.warns(RuntimeWarning, match="3 of 5 fits failed"):
        fits = js.fit_many("~ f", data, responses=columns)
    failures = {"empty": "invalid-input", "infinite": "invalid-input", "no level": "rank-deficient"}
    assert fits.status[fits.failed].to_dict() == failures
    for table in (fits.coef, fits.se, fits.p_value, fits.predict(data)):
        assert table.isna().all(axis=1).equals(fits.failed)
    for label in ("complete", "partial"):
        samples = [part.dropna().astype(float) for _, part in columns[label].groupby(data["f"])]
        assert fits.p_value.loc[label, "f"] == pytest.approx(stats.f_oneway(*samples).pvalue, 1e-5)
    with pytest.raises(ValueError, match="'infinite'.* row"):
        fits["infinite"]


def test_binary_responses_may_be_factors(data, responses):
    labels = (responses[["first", "third"]] > 0).map({True: "yes", False: "no"}.get)
    labels["constant"] = "no"
    with pytest.warns(RuntimeWarning, match=r"\(1 separated\).*'constant'"):
        fits = js.fit_many("~ t", data.join(labels), responses=list(labels), family="binomial")
    assert_row_equals_fit(
        fits, "third", js.fit("third ~ t", data.join(labels), family="binomial"), data
    )
    with pytest.raises(ValueError, match="needs its number of trials"):
        js.fit_many("~ t", data, responses={"p": data["t"]}, family="binomial")


def test_options_of_fit_reach_every_response(data, responses):
    markers = np.random.default_rng(4).normal(size=(15, 40))
    options = {"covariances": {"id": pd.DataFrame(markers @ markers.T / 40)}, "method": "ml"}
    fits = js.fit_many("~ t + (1 | id)", data, responses=responses, **options)
    fit = js.fit("third ~ t + (1 | id)", data.join(responses["third"]), **options)
    assert_row_equals_fit(fits, "third", fit, data)


def test_unequal_groups_equal_separate_fits(site_fits, sites):
    predictions = pd.Series(site_fits.predict_by_group(sites), sites.index)
    for label in "pqr":
        rows = sites[sites["site"] == label]
        fit = js.fit("y ~ s(x)", rows, weights="w")
        assert_row_equals_fit(site_fits, label, fit, sites)
        np.testing.assert_allclose(site_fits[label].fitted, fit.fitted)
        np.testing.assert_allclose(predictions[rows.index], fit.fitted, atol=1e-5)
    assert predictions.isna().equals(sites["site"] == "s")
    with pytest.raises(ValueError, match="Group 's': .*x"):
        site_fits["s"]


def test_groups_equal_least_squares_lines():
    sleep = js.datasets.load("sleepstudy").assign(half=lambda frame: frame["Days"] % 2)
    fits = js.fit_many("Reaction ~ .", sleep, by=["Subject", "half"])
    for label, rows in sleep.groupby(["Subject", "half"], observed=True):
        line = stats.linregress(rows["Days"], rows["Reaction"])
        actual = [table.loc[label, "Days"] for table in (fits.coef, fits.se, fits.p_value)]
        np.testing.assert_allclose(actual, [line.slope, line.stderr, line.pvalue], rtol=1e-5)
    assert fits[label].coef["Days"] == pytest.approx(line.slope)


def test_groups_with_different_reference_levels_warn(data):
    rows = data[data["f"] != np.where(data["id"] < 7, "a", "b")].assign(early=data["id"] < 7)
    with pytest.warns(UserWarning, match="without the reference level"):
        fits = js.fit_many("w ~ f", rows, by="early")
    means = rows.groupby(["early", "f"])["w"].mean()
    assert fits.coef.loc[False, "f[T.c]"] == pytest.approx(means[False, "c"] - means[False, "a"])


def test_results_save_and_pickle(smooth_fits, site_fits, data, sites, tmp_path):
    for fits, new, label in [(smooth_fits, data, "third"), (site_fits, sites, "q")]:
        fits.save(tmp_path / "fits")
        for copy in (js.load(tmp_path / "fits"), pickle.loads(pickle.dumps(fits))):
            pd.testing.assert_frame_equal(copy.predict(new), fits.predict(new))
            assert str(copy.summary()) == str(fits.summary())
            assert copy[label].edf == pytest.approx(fits.edf[label], rel=1e-5)


def test_checkpoint_resumes_only_the_same_responses(smooth_fits, data, responses, tmp_path):
    for _ in range(2):
        fits = js.fit_many("~ s(t, k=8)", data, responses=responses, checkpoint=tmp_path)
        pd.testing.assert_frame_equal(fits.p_value, smooth_fits.p_value)
    with pytest.raises(ValueError, match="another study"):
        js.fit_many("~ s(t, k=8)", data, responses=responses + 1, checkpoint=tmp_path)


def test_result_is_independent_of_later_edits(data, responses):
    matrix = responses.to_numpy(copy=True)
    fits = js.fit_many("~ s(t, k=8)", data, responses=matrix)
    matrix[:], table = 0, fits.coef
    table.iloc[:] = 0
    np.testing.assert_allclose(fits.coef["Intercept"], responses.mean())
    assert fits[0].coef["Intercept"] == pytest.approx(responses["first"].mean())


def test_summary_and_plots_show_the_tables(smooth_fits, site_fits):
    tests = smooth_fits.summary().tables["Term tests"]
    assert tests.loc["s(t)", "p < 0.05"] == (smooth_fits.p_value["s(t)"] < 0.05).sum()
    for fits, name in [(smooth_fits, "t"), (site_fits, "x")]:
        x, y = fits.plot(ax=Figure().add_subplot()).lines[1].get_xydata().T
        np.testing.assert_allclose(y, fits.predict({name: x}).iloc[1])
    points = site_fits.plot("coefficients", ax=Figure().add_subplot()).lines[0].get_xdata()
    np.testing.assert_allclose(np.sort(points), np.sort(site_fits.coef["Intercept"].dropna()))
    histogram = site_fits.plot("p_values", ax=Figure().add_subplot()).patches[0]
    assert histogram.get_data().values.sum() == 3


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("~ t", {}, "either responses= or by="),
        ("w ~ t", {"responses": ["w"]}, "no left-hand side"),
        ("~ t", {"responses": ["ww"]}, "Did you mean 'w'"),
        ("~ t", {"responses": ["w", "w"]}, "several columns named 'w'"),
        ("~ t", {"responses": ["f"]}, "'f'"),
        ("~ t", {"responses": np.zeros((5, 2))}, "Lengths differ"),
        ("~ t", {"responses": pd.DataFrame(np.zeros((ROW_COUNT, 2)))}, "index does not match"),
        ("~ t", {"responses": np.zeros(ROW_COUNT)}, "a column for each fit"),
        ("w ~ tt", {"by": "f"}, "no column 'tt'"),
        ("w ~ t", {"by": "ff"}, "no column 'ff'"),
        ("w ~ t", {"by": "f", "family": "normall"}, "choose from"),
    ],
)
def test_invalid_arguments_raise(data, formula, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.fit_many(formula, data, **options)
