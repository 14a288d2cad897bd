"""`Specification` against `Fit`, finite differences and closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxsmooth as js
from jaxsmooth.analysis.term_tests import build_parametric_table
from jaxsmooth.core import Status

pytestmark = pytest.mark.usefixtures("x64")

ROW_COUNT = 150
MODELS = {
    "additive": (
        "log(size) ~ s(x, k=5) + s(u, bs='cc', k=5) + poly(z, 2) + scale(t) * C(f, contr.sum) "
        "+ I(a == 'p') + C(floor(2 * u)) + offset(t / 2)",
        {"weights": "w"},
    ),
    "interactions": ("y ~ te(x, u, k=3) + s(t, by=z, k=4) + s(z, by=a, k=4)", {"lam": 0.5}),
    "mixed": ("y ~ t + f + s(u, bs='cc', k=5) + (t | id) + (1 | a:f)", {}),
    "binomial": ("cbind(wins, losses) ~ t + f", {"family": "binomial"}),
}


def make_data(seed):
    rng = np.random.default_rng(seed)
    x, u, t, z = rng.uniform(size=(4, ROW_COUNT))
    group, f, a = (rng.integers(count, size=ROW_COUNT) for count in (10, 3, 2))
    effects = rng.normal(size=(3, 10))
    mean = np.sin(5 * x) / 2 + np.sin(2 * np.pi * u) / 3 + f / 8
    mean += effects[0, group] / 2 + effects[1, group] * t + effects[2, 2 * f + a] / 2
    y, trials = rng.normal(mean, 0.4), rng.integers(3, 9, ROW_COUNT)
    wins = rng.binomial(trials, 1 / (1 + np.exp(-mean)))
    labels = {"id": 100 + group, "f": np.array(list("klm"))[f], "a": np.array(list("pq"))[a]}
    responses = {"y": y, "size": np.exp(y), "wins": wins, "losses": trials - wins}
    w = rng.uniform(0.5, 2, ROW_COUNT)
    return pd.DataFrame({"x": x, "u": u, "t": t, "z": z, "w": w} | labels | responses)


def to_columns(spec, data):
    """`data` as JAX arrays, with codes for the model's factors."""
    codes = {name: levels.get_indexer(data[name]) for name, levels in spec.levels.items()}
    return jax.tree.map(jnp.asarray, dict(data.select_dtypes("number")) | codes)


def get_p_values(fit):
    return dict(build_parametric_table(fit._estimate)["p_value"]) | dict(fit.terms["p_value"])


DATA, OTHER, NEW = make_data(0), make_data(1), make_data(2)[:6]


@pytest.mark.parametrize("name", MODELS)
def test_solve_on_traced_columns_equals_refit(name):
    formula, options = MODELS[name]
    spec = js.specify(formula, DATA.drop(columns=["y", "size"]), **options)
    expected = js.fit(formula, DATA, **options).refit(OTHER)
    new = NEW.assign(id=[100, 101, 102, 103, 104, 999])

    @jax.jit
    def analyze(columns, new_columns):
        result = spec.solve(columns)
        return result, result.se, result.interval(new_columns), result.test_terms()

    result, se, interval, p_values = analyze(to_columns(spec, OTHER), to_columns(spec, new))
    assert spec.coef_names == list(expected.coef.index)
    assert Status(int(result.status)).label == expected.status
    assert_allclose(result.coef, expected.coef, rtol=1e-5, atol=1e-6)
    assert_allclose(result.fitted, expected.fitted, atol=1e-6)
    assert_allclose(se, expected.se, rtol=1e-5)
    assert_allclose([result.edf, result.sigma], [expected.edf, expected.sigma], rtol=1e-5)
    assert_allclose(result.loglik, expected.loglik, rtol=1e-8)
    assert_allclose(np.transpose(interval), expected.interval(new), rtol=1e-5, atol=1e-6)
    assert p_values == pytest.approx(get_p_values(expected), rel=1e-4)


def test_gradients_match_finite_differences():
    spec = js.specify("y ~ x + s(u, k=4) + (1 | id)", DATA, weights="w")
    columns = {name: jnp.asarray(DATA[name]) for name in ("y", "x", "u", "w")}

    @jax.jit
    @jax.value_and_grad
    def summarize(columns):
        result = spec.solve(columns)
        return result.coef[1] + result.se[1] + sum(map(jnp.log, result.test_terms().values())) / 10

    gradient, rng = summarize(columns)[1], np.random.default_rng(0)
    for name, values in columns.items():
        step = 3e-5 * rng.normal(size=ROW_COUNT)
        above, below = (summarize(columns | {name: values + sign * step})[0] for sign in (1, -1))
        assert_allclose(gradient[name] @ step, (above - below) / 2, rtol=1e-5)
    # An invalid fit must not put NaN into the gradient of its batch.
    value, gradient = summarize(columns | {"y": columns["y"].at[0].set(jnp.nan)})
    assert np.isnan(value) and not np.any(jax.tree.leaves(gradient))


@pytest.fixture(scope="module")
def smooth_fit():
    return js.fit("y ~ s(x, k=8)", DATA)


def test_batch_of_responses_equals_refits_and_isolates_a_failure(smooth_fit):
    spec, rng = smooth_fit.spec, np.random.default_rng(0)
    signal = np.sin(5 * DATA["x"].to_numpy())
    responses = rng.normal(np.array([[0], [0.3], [3], [1]]) * signal)
    responses[3, 7] = np.nan
    results = jax.vmap(lambda y: spec.solve({"y": y}))(responses)
    p_values, intervals = results.test_terms()["s(x)"], results.interval({"x": NEW["x"]})
    for i, y in enumerate(responses[:3]):
        expected = smooth_fit.refit(DATA.assign(y=y))
        assert_allclose(p_values[i], expected.terms["p_value"].item(), rtol=1e-5)
        assert_allclose(results.se[i], expected.se, rtol=1e-5)
        assert_allclose(intervals["upper"][i], expected.interval(NEW)["upper"], rtol=1e-5)
    assert results.status[3] == Status.INVALID_INPUT
    assert np.isnan([p_values[3], *results.se[3], *intervals.lower[3]]).all()


def test_counts_copy_and_remove_rows(smooth_fit):
    spec, counts = smooth_fit.spec, np.arange(ROW_COUNT) % 3
    x = np.where(counts == 0, np.nan, DATA["x"])
    result = spec.solve({"x": x}, counts)
    expected = smooth_fit.refit(DATA.loc[DATA.index.repeat(counts)])
    assert_allclose(result.test_terms()["s(x)"], expected.terms["p_value"].item(), rtol=1e-5)
    assert_allclose(
        np.transpose(result.interval(NEW, 0.9, kind="prediction")),
        expected.interval(NEW, "prediction", 0.9),
        rtol=1e-5,
    )
    prediction = result.predict({"x": [0.5, np.nan, 2.0]})
    assert_allclose(prediction, expected.predict({"x": [0.5, np.nan, 2.0]}), rtol=1e-5)
    assert spec.solve({"x": x}, np.ones(ROW_COUNT)).status == Status.INVALID_INPUT


def test_design_matrix_and_model_reproduce_the_fit(smooth_fit):
    spec = pickle.loads(pickle.dumps(smooth_fit.spec))
    assert_allclose(spec.design_matrix(NEW) @ smooth_fit.coef.to_numpy(), smooth_fit.predict(NEW))
    solution = js.core.solve(spec.build_model({"x": OTHER["x"]}), OTHER["y"].to_numpy())
    assert_allclose(solution.coef, smooth_fit.refit(OTHER).coef, rtol=1e-5)


def test_simulated_responses_have_the_requested_moments():
    t, group, item = np.tile([1.0, 2, 4], 3), np.repeat([0, 1, 2], 3), np.arange(9) % 2
    spec = js.specify("~ t + (t | id) + (1 | item)", {"t": t, "id": group, "item": item})
    truth = {"coef": {"t": 2}, "sd": {"id": [1, 0.5], "item": 0.7}, "corr": -0.6, "sigma": 0.8}
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.vmap(lambda key: spec.simulate(key, **truth))(keys)
    columns = np.column_stack([np.ones(9), t])
    within = columns @ [[1, -0.3], [-0.3, 0.25]] @ columns.T
    covariance = within * np.equal.outer(group, group) + 0.49 * np.equal.outer(item, item)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance + 0.64 * np.eye(9)), (draws - 2 * t).T)
    assert_allclose(whitened.mean(axis=1), 0, atol=0.03)
    assert_allclose(np.cov(whitened), np.eye(9), atol=0.04)
    assert_allclose(spec.simulate(keys[0], coef=[1, 2], sd=0, sigma=0), 1 + 2 * t)


def test_simulated_counts_follow_the_family_and_the_offset():
    spec = js.specify("n ~ offset(log(exposure))", {"exposure": [1, 2]}, family="negbin")
    columns = {"exposure": np.full(20_000, 3.0)}
    counts = spec.simulate(jax.random.key(0), columns, coef=np.log([2]), dispersion=4)
    assert_allclose([counts.mean(), counts.var()], stats.nbinom.stats(4, 0.4), rtol=0.04)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda spec: spec.solve(), "needs 'y'"),
        (lambda spec: spec.solve({"Y": DATA["y"]}), "no column 'Y'"),
        (lambda spec: spec.solve({"y": np.ones(5)}), "'x' cannot be left out"),
        (lambda spec: spec.solve({"y": np.ones(5), "x": np.ones(6)}), "one positive length"),
        (lambda spec: spec.solve({"y": np.ones((2, ROW_COUNT))}), "jax.vmap"),
        (lambda spec: spec.solve({"y": DATA["y"], "id": DATA["id"]}), "codes from 0 to 9"),
        (lambda spec: spec.solve({"y": DATA["y"], "id": jnp.ones(ROW_COUNT)}), "integer codes"),
        (lambda spec: spec.solve(DATA["y"]), "dict of arrays"),
        (lambda spec: spec.simulate(jax.random.key(0), sd={"ID": 1}), "choose from 'id'"),
        (lambda spec: spec.simulate(jax.random.key(0), sd=-1), "from 0 to inf"),
        (lambda spec: spec.simulate(jax.random.key(0), coef=[1, 2, 3]), r"shape \(2,\)"),
        (lambda spec: spec.simulate(jax.random.key(0), corr=0.5), "corr does not apply"),
        (lambda spec: spec.simulate(jax.random.key(0), dispersion=2), "pass sigma="),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(js.specify("~ x + (1 | id)", DATA[["x", "id"]]))


def test_tracer_passed_to_fit_or_predict_points_to_spec(smooth_fit):
    x = jnp.asarray(DATA["x"])
    for function in [
        lambda x: js.fit(smooth_fit.formula, {"x": x, "y": DATA["y"]}).edf,
        lambda x: js.fit(smooth_fit.formula, DATA, weights=x).edf,
        lambda x: smooth_fit.predict({"x": x}),
    ]:
        with pytest.raises(TypeError, match=r"fit\.spec"):
            jax.jit(function)(x)
