"""Simulation studies of a normal mean, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxsmooth import batch
from jaxsmooth.models.study import simulate
from jaxsmooth.serialization.storage import load

REPLICATES = 20_000


def estimate_normal_mean(key, n, mean, noise):
    y = mean + noise * jax.random.normal(key, (n,))
    return {"estimate": y.mean() + 0.1, "se": noise / n**0.5}


@pytest.fixture(scope="module")
def study():
    grid = {"noise": [1.0, 2.0], "n": [4, 16], "mean": [0, 0.5]}
    return simulate(estimate_normal_mean, REPLICATES, grid=grid)


def test_the_frame_is_tidy_and_settings_share_their_keys(study):
    frame = study.frame
    assert list(frame) == ["noise", "n", "mean", "replicate", "estimate", "se"]
    assert frame["estimate"].dtype == np.float64 and not jax.config.jax_enable_x64
    assert frame.set_index(["noise", "n", "mean", "replicate"]).index.is_monotonic_increasing
    with jax.enable_x64(True):
        run_trial = jax.jit(
            lambda key: estimate_normal_mean(batch.replicate_key(key, 7), 16, 0.0, 1.0)
        )
        error = float(run_trial(jax.random.key(0))["estimate"]) - 0.1
    rows = frame.query("n == 16 and replicate == 7")
    np.testing.assert_allclose(rows["estimate"], rows["mean"] + rows["noise"] * error + 0.1)


def test_performance_and_its_monte_carlo_errors(study):
    table = study.performance("mean")
    pd.testing.assert_frame_equal(table, study.performance(lambda mean, **_: {"estimate": mean}))
    se, z = table["noise"] / np.sqrt(table["n"]), stats.norm.ppf(0.975)

    def compute_acceptance_probability(shift):
        return stats.norm.cdf(z - shift / se) - stats.norm.cdf(-z - shift / se)

    rmse, coverage, power = (
        np.hypot(se, 0.1),
        compute_acceptance_probability(0.1),
        1 - compute_acceptance_probability(table["mean"] + 0.1),
    )
    exact = {
        "bias": (0.1, se),
        "empirical_se": (se, se / np.sqrt(2)),
        "rmse": (rmse, np.sqrt(2 * se**4 + 0.04 * se**2) / (2 * rmse)),
        "coverage": (coverage, np.sqrt(coverage * (1 - coverage))),
        "power": (power, np.sqrt(power * (1 - power))),
    }
    for name, (value, deviation) in exact.items():
        np.testing.assert_allclose(table[f"{name}_mcse"], deviation / REPLICATES**0.5, rtol=0.05)
        assert (abs(table[name] - value) < 3.5 * table[f"{name}_mcse"]).all(), name


def test_a_study_saves_and_pickles(study, tmp_path):
    study.save(tmp_path / "study")
    for copy in (load(tmp_path / "study"), pickle.loads(pickle.dumps(study))):
        pd.testing.assert_frame_equal(copy.frame, study.frame)
        assert (copy.settings, copy.replicates) == (study.settings, REPLICATES)


def test_trial_can_contain_a_bootstrap():
    def trial(key):
        data_key, resampling_key = jax.random.split(key)
        y = jax.random.uniform(data_key, (100,))
        means = batch.bootstrap(resampling_key, lambda y, c: c @ y / 100, batch.pairs(y), 200)
        return {"mean": y.mean(), "mean_se": means.std()}

    assert simulate(trial, 2000).performance(0.5)["coverage"].item() == pytest.approx(
        0.945, abs=0.02
    )


def test_numbers_are_traced_unless_the_trial_branches_on_them():
    traced_operations = []

    def trial(key, power, scale, how):
        traced_operations.append(how)
        return {"value": scale**power if how == "power" else scale * power}

    grid = {"power": [1, 2, 3], "scale": [0.5, 4.0], "how": ["power", "product"]}
    values = simulate(trial, 1, grid=grid).frame["value"].tolist()
    assert values == pytest.approx([0.5, 0.5, 4, 4, 0.25, 1, 16, 8, 0.125, 1.5, 64, 12])
    assert traced_operations == ["power", "product"]
    branching = simulate(lambda key, x: {"y": 1 if x > 1 else 0}, 2, grid={"x": [0.5, 1.5]})
    assert branching.frame["y"].tolist() == [0, 0, 1, 1]


def test_checkpoint_rejects_changed_constants(tmp_path):
    constants = {"shift": np.zeros(3), "scale": 1.0}

    def trial(key, x):
        return {"y": jax.jit(lambda x: x * constants["scale"] + constants["shift"])(x).sum()}

    def sum_outputs(**options):
        return simulate(trial, 2, **{"grid": {"x": [1.0, 2.0]}} | options).frame["y"].sum()

    assert sum_outputs(checkpoint=tmp_path) == sum_outputs(checkpoint=tmp_path) == 18
    with pytest.raises(ValueError, match="another study"):
        sum_outputs(checkpoint=tmp_path, grid={"x": [1.0, 3.0]})
    original = dict(constants)
    for change in ({"shift": np.array([0, 0, 1e-12])}, {"scale": 2.0}):
        constants.update(original | change)
        with pytest.raises(ValueError, match="another study"):
            sum_outputs(checkpoint=tmp_path)
    assert sum_outputs() == 36


def test_arrays_intervals_p_values_and_failures():
    def trial(key):
        u = jax.random.key_data(key)[0] / 2**32
        coef = jnp.array([u, jnp.where(u < 0.25, jnp.nan, 5.0)])
        bounds = {"coef_lower": coef - 0.1, "coef_upper": coef + 0.1}
        return {"coef": coef, **bounds, "coef_p_value": jnp.array([u, 0.0])}

    study = simulate(trial, REPLICATES)
    with pytest.warns(UserWarning, match="of 20,000 replicates failed"):
        table = study.performance([0.5, 5.0]).set_index("estimand")
    assert list(table.index) == ["coef[0]", "coef[1]"]
    np.testing.assert_allclose(table["failed"] / REPLICATES, [0, 0.25], atol=0.01)
    np.testing.assert_allclose(table[["coverage", "power"]], [[0.2, 0.05], [1, 1]], atol=0.01)
    with pytest.raises(ValueError, match="truth names 'slope'"):
        study.performance({"slope": 1})


@pytest.mark.parametrize(
    ("trial", "options", "message"),
    [
        (lambda key: None, {}, "must return a p-value, or a dict"),
        (lambda key, a: {"b": a}, {"grid": {"a": 1}}, "must be a list"),
        (lambda key, a: {"a": a}, {"grid": {"a": [1]}}, "'a' names two columns"),
        (lambda key: {"a": 1}, {"seed": -1}, "seed must be"),
    ],
)
def test_invalid_studies_raise(trial, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(trial, 2, **options)
