"""Type 3 tests against R, and the distributions behind the tests and intervals."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxsmooth as js
from jaxsmooth.analysis.term_tests import build_parametric_table
from jaxsmooth.core.numerics import distributions
from jaxsmooth.runtime.programs import get_program

R = json.loads((Path(__file__).parents[1] / "reference" / "type3.json").read_text())
SLEEP = js.datasets.load("sleepstudy")
ROW = np.arange(len(SLEEP))
DATA = SLEEP.assign(
    arm=pd.Categorical(SLEEP["Subject"].astype(int) % 3),
    phase=pd.Categorical(np.minimum(SLEEP["Days"] // 3, 2)),
    is_odd=ROW % 2 == 1,
)[(ROW % 7 != 0) & (ROW % 11 != 3)]


def test_linear_model_tests_equal_drop1_under_sum_contrasts():
    table = build_parametric_table(
        js.fit("Reaction ~ arm * phase * is_odd + phase * Days", DATA)._estimate
    )
    expected = [R["linear"][label] for label in table.index]
    assert_allclose(table[["num_df", "statistic", "p_value"]], expected, rtol=1e-6)


def test_mixed_model_tests_agree_with_lmertest_under_any_contrasts():
    template = "Reaction ~ {0} * {1} + {0} * Days + (Days | Subject)"
    fit = js.fit(template.format("arm", "phase"), DATA)
    table = build_parametric_table(fit._estimate)
    expected = np.array([R["mixed"][label] for label in table.index])
    assert_allclose(table[["num_df", "den_df", "statistic"]], expected[:, :3], rtol=1e-4)
    recoded = template.format("C(arm, contr.helmert)", "C(phase, contr.treatment(2))")
    assert_allclose(build_parametric_table(js.fit(recoded, DATA)._estimate), table, rtol=1e-5)


def test_one_column_term_has_the_summarys_p_value():
    fit = js.fit("Reaction ~ Days + (Days | Subject)", DATA)
    row = fit.summary().tables["Parametric coefficients"].loc["Days"]
    expected = [1, row["df"], row["statistic"] ** 2, row["p_value"]]
    assert_allclose(build_parametric_table(fit._estimate).loc["Days"], expected)


def test_tests_of_an_additive_model_compile_nothing_beyond_its_covariance():
    fit = js.fit(
        "Reaction ~ arm + s(Days, k=5) + s(Subject, bs='cc', k=5)", DATA.astype({"Subject": int})
    )
    assert fit.covariance.notna().all(axis=None)
    calls = get_program.cache_info()[:2]
    assert len(fit.summary().tables["Smooth terms"]) == 2
    assert get_program.cache_info()[:2] == calls


def test_f_tail_is_accurate_for_any_degrees_of_freedom():
    num_df, den_df, p = np.meshgrid(
        [1, 2, 5, 30, 1000], [1, 2.5, 10, 200, 1e5], [0.999, 0.6, 0.4, 0.05, 1e-4, 1e-10]
    )
    statistic = stats.f.isf(p, num_df, den_df)
    expected = stats.f.sf(statistic, num_df, den_df)
    assert_allclose(distributions.compute_f_tail(statistic, num_df, den_df), expected, rtol=1e-6)


@pytest.mark.parametrize("x", [0.05, 0.5, 1.5, 12])
@pytest.mark.parametrize(("weight", "count"), [(1e-3, 40), (0.02, 40), (0.3, 3), (1e-6, 1)])
def test_tail_with_one_dominant_weight_is_the_convolution(x, weight, count):
    def compute_integrand(u):
        return stats.chi2.sf(x - weight * stats.chi2.ppf(u, count), 1)

    expected = integrate.quad(compute_integrand, 0, 1, epsabs=1e-9, limit=200)[0]
    weights = np.append(1, np.full(count, weight))
    assert_allclose(distributions.compute_weighted_chi_square_tail(x, weights), expected, rtol=1e-6)


def test_t_quantile_in_jax_is_scipys_and_is_differentiable(x64):
    df, level = np.meshgrid([1, 1.5, 3, 8, 100, 1e6, np.inf], [0.1, 0.5, 0.95, 0.9999])
    quantiles = jax.jit(distributions.compute_t_quantile)(df, level)
    assert_allclose(quantiles, stats.t.ppf((1 + level) / 2, df), rtol=1e-6)
    derivative = jax.jit(jax.grad(distributions.compute_t_quantile))(jnp.array(5.0), 0.95)
    assert_allclose(derivative, np.diff(stats.t.ppf(0.975, [4.999, 5.001])) / 0.002, rtol=1e-5)
