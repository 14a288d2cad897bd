"""Scenarios, nested outputs, statuses and the curves of a study, against closed forms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from scipy import stats

import jaxsmooth as js
from jaxsmooth.core import Status

REPLICATES = 20_000


class Interval(NamedTuple):
    estimate: jax.Array
    se: jax.Array


def run_z_test(key, shift, n=1):
    return norm.sf(n**0.5 * shift + jax.random.normal(key))


def assert_within_monte_carlo_error(table, measure, expected):
    assert (abs(table[measure] - expected) < 3.5 * table[f"{measure}_mcse"]).all()


@pytest.fixture(scope="module")
def power_study():
    return js.simulate(run_z_test, REPLICATES, grid={"n": [1, 4], "shift": [1.0, 0.0, 0.5]})


def test_bare_p_value_gives_power(power_study):
    table = power_study.performance()
    expected = stats.norm.sf(stats.norm.isf(0.05) - np.sqrt(table["n"]) * table["shift"])
    assert_within_monte_carlo_error(table, "power", expected)
    assert table["bias"].isna().all() and (table["estimand"] == "p_value").all()
    with pytest.raises(ValueError, match="omit truth"):
        power_study.performance(0.0)


def test_scenarios_equal_the_same_settings_of_a_grid(power_study):
    scenarios = [{"n": 4, "shift": 0.5}, {"shift": 1.0, "n": 1}, {"n": 4, "shift": 0.5}]
    full = power_study.frame.set_index(["n", "shift"])["p_value"].sort_index(kind="stable")
    expected = np.concatenate([full[4, 0.5][:5], full[1, 1.0][:5], full[4, 0.5][:5]])
    for grid in (scenarios, pd.DataFrame(scenarios), [scenarios[0], {"shift": 1.0}, scenarios[2]]):
        study = js.simulate(run_z_test, 5, grid=grid)
        np.testing.assert_allclose(study.frame["p_value"], expected)
        assert study.settings == ["n", "shift"] and len(study.performance()) == 3


def test_nested_outputs_are_matched_to_their_estimates():
    def trial(key):
        z = jax.random.normal(key)
        methods = {"exact": Interval(z, 1.0), "narrow": Interval(z + 1, 0.5)}
        return methods | {"p_value": {"s(x)[a.b]": norm.sf(z), "f": norm.sf(z + 2)}}

    study = js.simulate(trial, REPLICATES)
    assert list(study.frame)[1:4] == ["exact.estimate", "exact.se", "narrow.estimate"]
    table = study.performance(0.0)
    narrow_coverage = stats.norm.cdf(-0.02) - stats.norm.cdf(-1.98)
    assert_within_monte_carlo_error(table, "coverage", [0.95, narrow_coverage])
    assert table["model_se"].tolist() == [1.0, 0.5]
    for truth in ({"exact": 0, "narrow": 0}, {"exact.estimate": 0, "narrow": {"estimate": 0}}):
        pd.testing.assert_frame_equal(study.performance(truth), table)
    tests = study.performance().set_index("estimand").loc[["s(x)[a.b]", "f"]]
    assert_within_monte_carlo_error(tests, "power", [0.05, stats.norm.sf(1.645 - 2)])


def test_roles_may_be_the_outer_keys():
    def trial(key):
        z = jax.random.normal(key)
        p_values = {"a": 0.0, "b": 1.0}
        return {"coef": {"a": z, "b": 2 * z}, "se": {"a": 1.0, "b": 2.0}, "p_value": p_values}

    table = js.simulate(trial, REPLICATES).performance({"coef": {"a": 0, "b": 0}})
    assert_within_monte_carlo_error(table, "coverage", 0.95)
    assert table["power"].tolist() == [1, 0] and table["model_se"].tolist() == [1, 2]


def test_summed_mse_and_mean_model_standard_error():
    def trial(key):
        z = jax.random.normal(key, (3,))
        return {"coef": z * jnp.array([1.0, 2.0, 3.0]), "coef_se": z**2}

    table = js.simulate(trial, REPLICATES).performance(np.ones(3))
    assert_within_monte_carlo_error(table, "summed_mse", 14 + 3)
    np.testing.assert_allclose(table["summed_mse"], (table["rmse"] ** 2).sum())
    # The variance of (σz − 1)² is 2σ⁴ + 4σ².
    np.testing.assert_allclose(table["summed_mse_mcse"], (252 / REPLICATES) ** 0.5, rtol=0.05)
    assert_within_monte_carlo_error(table, "model_se", 1)
    np.testing.assert_allclose(table["model_se_mcse"], (2 / REPLICATES) ** 0.5, rtol=0.05)


def test_failed_counts_the_statuses_that_apply():
    def trial(key):
        u = jax.random.uniform(key)
        inner = {"estimate": u, "status": jnp.where(u > 0.8, Status.SEPARATED, Status.CONVERGED)}
        status = jnp.where(u < 0.1, Status.NOT_CONVERGED, Status.BOUNDARY)
        return {"a": inner, "b": {"estimate": u}, "c_p_value": u, "status": status}

    study = js.simulate(trial, 1000)
    u = study.frame["c_p_value"]
    with pytest.warns(UserWarning, match="replicates failed"):
        table = study.performance().set_index("estimand")
    low, high = (u < 0.1).sum(), (u > 0.8).sum()
    assert table["failed"].to_dict() == {"a.estimate": low + high, "b.estimate": low, "c": low}
    assert table.loc["c", "power"] == 0
    with pytest.warns(UserWarning, match="3 of 3"):
        table = js.simulate(lambda key: {"status": Status.RANK_DEFICIENT}, 3).performance()
    assert table["failed"].item() == 3


@pytest.mark.parametrize(
    ("trial", "grid", "message"),
    [
        (lambda key: 2.0, None, "not a p-value"),
        (lambda key: {"x": 0.5}, None, 'under the key "p_value"'),
        (lambda key: {"p_value": 0.5, "status": True}, None, "core.Status"),
        (lambda key: {"a.b": 1, "a": {"b": 2}}, None, "two outputs named 'a.b'"),
        (lambda key: {"a": {"b": "text"}}, None, "'a.b' is 'text'"),
        (lambda key: {}, None, "at least one output"),
        (run_z_test, [], "at least one dict"),
        (run_z_test, [0.5], "at least one dict"),
    ],
)
def test_invalid_outputs_and_scenarios_raise(trial, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.simulate(trial, 2, grid=grid).performance()


def test_power_curves_show_the_performance_table(power_study):
    ax = power_study.plot(ax=Figure().add_subplot())
    table = power_study.performance().sort_values("shift")
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("shift", "n")
    for n, container in zip([1, 4], ax.containers, strict=True):
        expected = table.loc[table["n"] == n, ["shift", "power"]]
        np.testing.assert_allclose(container.lines[0].get_xydata(), expected)
    with pytest.raises(ValueError, match="truth="):
        power_study.plot("coverage")


def test_coverage_plot_takes_labels_as_a_setting():
    def trial(key, kind):
        return Interval(jax.random.normal(key), 1.0 if kind == "$exact$" else 0.5)

    study = js.simulate(trial, 500, grid={"kind": ["$exact$", "narrow"]})
    ax = study.plot("coverage", truth=0, ax=Figure().add_subplot())
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"\$exact\$", "narrow"]
    coverage = ax.containers[0].lines[0].get_xydata()[:, 1]
    np.testing.assert_allclose(coverage, study.performance(0)["coverage"])


def test_fits_of_concrete_data_work_inside_a_trial():
    data = js.datasets.load("sleepstudy")

    def compute_pilot_values():
        mixed = js.fit("Reaction ~ Days + (1 | Subject)", data)
        ridge = js.ridge("Reaction ~ Days", data, k=0.1)
        return np.array([mixed.predict(data)[0], mixed.se["Days"], ridge.predict(data)[0]])

    frame = js.simulate(lambda key: {"pilot": compute_pilot_values()}, 2).frame
    np.testing.assert_allclose(frame.iloc[1, 1:], compute_pilot_values())
