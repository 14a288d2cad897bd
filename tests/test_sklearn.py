import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxsmooth as js
from jaxsmooth.sklearn import AdditiveClassifier, AdditiveRegressor, RidgeRegressor

MCYCLE = js.datasets.load("mcycle")
TIMES, ACCEL = MCYCLE[["times"]], MCYCLE["accel"]


@pytest.fixture
def linear():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    return X, X @ [1, -2, 0.5] + rng.normal(size=60), rng.uniform(0.2, 3, 60)


# Each width of X compiles, so these parameters leave out the search for a penalty.
@pytest.mark.parametrize(
    "estimator", [AdditiveRegressor(k=2), AdditiveClassifier(k=2), RidgeRegressor(k=0.1)], ids=repr
)
@pytest.mark.filterwarnings("ignore:Left out", "ignore:The predictors separate", "ignore:Skipping")
def test_scikit_learn_estimator_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 45


def test_additive_regressor_is_mgcvs_fit():
    model = AdditiveRegressor(k=20).fit(TIMES, ACCEL)
    assert model.edf_ == pytest.approx(12.7849, abs=1e-3)  # gam(accel ~ s(times, k=20, bs="cr"))
    assert model.fit_.plot().get_ylabel() == "accel"
    from_array = AdditiveRegressor("s(x0, k=20)").fit(TIMES.to_numpy(), ACCEL.to_numpy())
    np.testing.assert_allclose(from_array.predict(TIMES.to_numpy()), model.predict(TIMES))


def test_sample_weight_repeats_rows_when_lambda_is_chosen():
    X, y = TIMES, ACCEL.to_numpy()
    counts = np.append([0, 0], np.random.default_rng(0).integers(1, 3, len(y) - 2))
    rows = np.repeat(np.arange(len(y)), counts)
    weighted = AdditiveRegressor(k=20).fit(X, y, counts)
    repeated = AdditiveRegressor(k=20).fit(X.iloc[rows], y[rows])
    np.testing.assert_allclose(weighted.predict(TIMES), repeated.predict(TIMES), atol=1e-4)
    precisions = js.fit("y ~ s(times, k=20)", X.assign(y=y), weights=counts)
    assert abs(precisions.edf - weighted.edf_) > 0.01
    assert weighted.fit_ is None


def test_fractional_weights_agree_with_scikit_learn(linear):
    X, y, w = linear
    actual, reference = AdditiveRegressor(k=2).fit(X, y, w), LinearRegression().fit(X, y, w)
    np.testing.assert_allclose(actual.predict(X), reference.predict(X), atol=1e-9)

    labels = np.where(y > 0, "up", "down")
    actual = AdditiveClassifier(k=2).fit(X, labels, w)
    reference = LogisticRegression(C=1e15, solver="newton-cholesky", tol=1e-12).fit(X, labels, w)
    np.testing.assert_allclose(actual.predict_proba(X), reference.predict_proba(X), atol=1e-7)

    scaled = StandardScaler().fit(X, sample_weight=w).transform(X)
    actual, reference = RidgeRegressor(0.1).fit(X, y, w), Ridge(0.1 * w.sum()).fit(scaled, y, w)
    np.testing.assert_allclose(actual.predict(X), reference.predict(scaled), atol=1e-9)


def test_frames_may_contain_labels_times_and_non_identifier_names(linear):
    X, y, _ = linear
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(X[:, 1], "D")
    frame = pd.DataFrame({"y": X[:, 0], "my time": when, "g": np.where(X[:, 2] > 0, "a", "b")})
    X = np.column_stack([X[:, :2], X[:, 2] > 0])
    expected = LinearRegression().fit(X, y).predict(X)
    model = AdditiveRegressor(k=2).fit(frame, y)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-7)
    with pytest.raises(ValueError, match="NaN in .'g'."):
        model.predict(frame.assign(g=frame["g"].where(y > 0)))


def test_one_hot_columns_in_a_pipeline(linear):
    y, groups = linear[1], np.arange(60)[:, None] % 4
    with pytest.warns(UserWarning, match="Left out 1 .*'x3'"):
        model = make_pipeline(OneHotEncoder(sparse_output=False), AdditiveRegressor()).fit(
            groups, y
        )
    np.testing.assert_allclose(model.predict(groups[:4]), y.reshape(-1, 4).mean(axis=0))


def test_grid_search_in_two_processes(linear):
    X, y, _ = linear
    pipeline = make_pipeline(StandardScaler(), RidgeRegressor())
    grid = [
        {"ridgeregressor__k": [0.01, 100.0]},
        {"ridgeregressor": [AdditiveRegressor("x0 + x1 + x2"), AdditiveRegressor("x0")]},
    ]
    searches = [GridSearchCV(pipeline, grid, cv=KFold(2), n_jobs=n, refit=False) for n in (1, 2)]
    serial, parallel = (s.fit(X, y).cv_results_["mean_test_score"] for s in searches)
    np.testing.assert_allclose(parallel, serial)
    assert min(serial[[0, 2]]) > 0.7 > max(serial[[1, 3]])


@pytest.mark.parametrize(
    ("estimator", "weights", "message"),
    [
        (AdditiveRegressor(), np.full(60, 1 / 60), "mean of 1"),
        (RidgeRegressor(), np.full(60, 1 / 60), "mean of 1"),
        (RidgeRegressor(), np.full(60, -1), "Negative"),
        (RidgeRegressor(estimator="hubre"), None, "'huber'"),
        (AdditiveRegressor(k=1), None, "at least 2"),
        (AdditiveRegressor("s(x7)"), None, "no column 'x7'"),
    ],
)
def test_bad_input(linear, estimator, weights, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*linear[:2], weights)


def test_ridge_names_the_remedy_for_collinear_columns(linear):
    with pytest.raises(ValueError, match="Collinear.*positive k"):
        RidgeRegressor(0.0).fit(linear[0][:, [0, 1, 1]], linear[1])


def test_missing_extras_are_named():
    script = """
import sys
sys.modules.update(matplotlib=None, sklearn=None)
import jaxsmooth
for name in "plot", "sklearn":
    try:
        __import__(f"jaxsmooth.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "jaxsmooth[plot]" in output and "jaxsmooth[sklearn]" in output
