"""Term tests, marginal means, contrasts, posterior draws and diagnostics, against R and theory."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import jaxsmooth as js
from jaxsmooth.analysis.effects.studentized_range import (
    compute_tukey_p_value,
    compute_tukey_quantile,
)
from jaxsmooth.runtime.programs import get_program

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
R = json.loads((REFERENCE_DIRECTORY / "effects.json").read_text())
CASES = {case["table"]: case for case in R["cases"]}
MEAN_COLUMNS = ["estimate", "se", "df", "lower", "upper"]
GRID = pd.DataFrame({"age": np.linspace(8, 14, 7)})


def load_table(name):
    if not name.startswith("oats"):
        return pd.read_csv(REFERENCE_DIRECTORY / "data" / f"{name}.csv")
    data = js.datasets.load("oats")
    return data[data.index % 7 != 0] if name.endswith("unbalanced") else data


@cache
def fit_case(name, formula=None):
    return js.fit(formula or CASES[name]["formula"], load_table(name), family=CASES[name]["family"])


def assert_matches_r(table, expected):
    """Null entries are those that R lacks. Small p-values are compared as normal quantiles."""
    expected = pd.DataFrame(np.array(expected, float), table.index, table.columns)
    table = table.where(expected.notna())
    if "p_value" in table:
        # R's studentized range has an absolute error of about 1e-9.
        table, expected = (
            each.assign(p_value=stats.norm.isf(each["p_value"].clip(1e-7) / 2))
            for each in (table, expected)
        )
    assert_allclose(table, expected, rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("name", CASES)
def test_tables_match_r(name):
    case, fit = CASES[name], fit_case(name)
    arguments = case["factor"], case["by"]
    assert_matches_r(fit.anova(), case["type3"])
    assert_matches_r(fit.anova(type=2), case["type2"])
    assert_matches_r(fit.marginal_means(*arguments)[MEAN_COLUMNS], case["means"])
    for scale, expected in [
        ("link", case["pairs"]),
        ("response", case["response_pairs"] or case["pairs"]),
    ]:
        pairs = fit.pairwise(*arguments, scale=scale)
        assert_matches_r(pairs[[*MEAN_COLUMNS, "statistic", "p_value"]], expected)
    if case["goodness"]:
        values = fit.null_deviance, fit.deviance_explained, fit.adjusted_r_squared, fit.residual_df
        assert_allclose(values, case["goodness"], rtol=1e-4)
    if case["concurvity"]:
        assert_matches_r(fit.concurvity(), case["concurvity"])


def test_results_do_not_depend_on_the_coding():
    fit = fit_case("genotype")
    recoded = fit_case("genotype", "Wt ~ C(Litter, contr.sum) * C(Mother, contr.helmert)")
    assert_allclose(recoded.anova(type=2), fit.anova(type=2))
    assert_allclose(recoded.pairwise("Mother", "Litter"), fit.pairwise("Mother", "Litter"))
    cell_means = load_table("genotype").groupby(["Litter", "Mother"])["Wt"].mean()
    means = recoded.marginal_means(["Litter", "Mother"])["estimate"]
    pd.testing.assert_series_equal(means, cell_means, check_names=False)


def test_summary_names_its_statistics_and_prints_no_zero_p_value():
    summary = fit_case("oats").summary()
    coefficients = summary.tables["Parametric coefficients"]
    assert_allclose(coefficients["estimate"] / coefficients["se"], coefficients["statistic"])
    assert_allclose(summary.tables["Parametric terms (type 3)"], fit_case("oats").anova())
    assert {"t", "F", "R²"} <= set(str(summary).split())
    assert {"z", "χ²", "<2e-16"} <= set(str(fit_case("quine").summary()).split())
    assert "Parametric terms (type 3)" not in fit_case("whiteside").summary().tables


def test_calls_compile_nothing_beyond_the_summary():
    fit = fit_case("chickweight")
    fit.summary()
    calls, new = get_program.cache_info()[:2], {"Time": [2, 4], "Diet": "d1"}
    fit.anova(type=2), fit.marginal_means("Diet"), fit.pairwise("Diet"), fit.autocorrelation()
    fit.contrast(new, new | {"Diet": "d2"}, "simultaneous"), fit.design_matrix(new)
    fit.sample_posterior(new | {"Chick": "c1"})
    assert get_program.cache_info()[:2] == calls


@pytest.mark.parametrize(("count", "df"), [(2, 1), (3, 2.5), (5, 12), (40, 3), (200, 300)])
def test_tukey_distribution_is_scipys(count, df):
    t = np.array([0.5, 2.5, 4, 6])
    expected = stats.studentized_range.sf(np.sqrt(2) * t, count, df)
    assert_allclose(compute_tukey_p_value(t, count, np.full(4, df)), expected, rtol=1e-4)
    quantile = compute_tukey_quantile(count, np.array([df]), 0.95)
    assert_allclose(stats.studentized_range.cdf(np.sqrt(2) * quantile, count, df), 0.95, rtol=1e-5)


def test_contrast_follows_from_the_design_matrix():
    fit, data = fit_case("airquality"), load_table("airquality")
    first, second = (
        data[:20].assign(Temp=data["Temp"][:20].where(data.index[:20] != 3)),
        data[40:41],
    )
    assert_allclose(fit.design_matrix() @ fit.coef, fit.fitted)
    rows = fit.design_matrix(first).to_numpy() - fit.design_matrix(second).to_numpy()
    table, band = (fit.contrast(first, second, kind) for kind in ("confidence", "simultaneous"))
    assert_allclose(table["estimate"], fit.predict(first) - fit.predict(second))
    assert_allclose(table["se"] ** 2, np.sum(rows @ fit.covariance.to_numpy() * rows, axis=1))
    assert table.isna().all(axis=1).tolist() == [i == 3 for i in range(20)]
    assert (band["lower"] < table["lower"]).sum() == 19
    assert ((band["p_value"] < 0.05) == (band["lower"] * band["upper"] > 0)).all()
    assert fit.contrast(second, second, "simultaneous")["p_value"].tolist() == [1]


@pytest.mark.parametrize("name", ["oats_unbalanced", "chickweight", "insurance"])
def test_posterior_draws_have_the_intervals_moments(name):
    fit, new = fit_case(name), load_table(name)[::9]
    draws, interval = fit.sample_posterior(new, 8000, scale="link"), fit.interval(new, scale="link")
    assert_allclose((draws.mean(axis=0) - interval["estimate"]) / interval["se"], 0, atol=0.05)
    assert_allclose(draws.std(axis=0), interval["se"], rtol=0.035)


def test_posterior_draws_share_the_effects_of_an_unseen_group():
    fit = fit_case("orthodont")
    new = {"age": 9, "Sex": "Male", "Subject": ["M01", "new", "new", "other", None]}
    draws = fit.sample_posterior(new, 8000)
    assert_allclose(draws.std(axis=0), fit.interval(new)["se"], rtol=0.035)
    assert_allclose(draws[:, 1], draws[:, 2])
    assert np.corrcoef(draws[:, 2], draws[:, 3])[0, 1] < 0.2
    assert fit.sample_posterior(GRID.assign(Sex="Male"), 5).shape == (5, 7)


def test_autocorrelation_matches_nlme_in_any_row_order():
    fit = fit_case("orthodont")
    shuffled = fit.refit(load_table("orthodont").sample(frac=1, random_state=0))
    for table in (fit.autocorrelation(), shuffled.autocorrelation(time="age")):
        assert_allclose(table["estimate"], R["autocorrelation"], atol=1e-3)


def test_bootstrap_contrasts_agree_with_the_model():
    fit = fit_case("genotype")
    boot = fit.bootstrap(2000, "parametric", progress=False)
    first, second = ({"Litter": "A", "Mother": levels} for levels in (["B", "I"], "J"))
    for expected, table in [
        (fit.contrast(first, second), boot.contrast(first, second)),
        (fit.marginal_means("Mother"), boot.marginal_means("Mother")),
        (fit.pairwise("Mother"), boot.pairwise("Mother")),
    ]:
        assert table.index.equals(expected.index)
        assert_allclose(table["estimate"], expected["estimate"])
        assert_allclose(table.eval("upper - lower"), expected.eval("upper - lower"), rtol=0.06)


def test_likelihood_ratio_tests_match_r():
    small = fit_case("chickweight", "weight ~ Time + (Time | Chick)")
    table = js.anova(fit_case("chickweight"), small)
    assert table["method"].tolist() == ["ml", "ml"] and table.index[0] == small.formula
    columns = ["df", "statistic", "p_value"]
    assert_allclose(table[columns].iloc[1], R["comparisons"]["fixed"], rtol=1e-4)

    # A restricted likelihood depends on the fixed effects' coding, and the test must not.
    small = fit_case("orthodont", "distance ~ scale(age) * C(Sex, contr.sum) + (1 | Subject)")
    df, statistic, p_value = js.anova(small, fit_case("orthodont"))[columns].iloc[1]
    assert_allclose([df, statistic], R["comparisons"]["variance"], rtol=1e-4)
    assert_allclose(p_value, stats.chi2.sf(statistic, [1, 2]).mean(), rtol=1e-5)


def test_simulated_test_of_linear_models_approaches_the_f_test():
    fits = fit_case("genotype", "Wt ~ Mother"), fit_case("genotype")
    assert_allclose(
        js.anova(*fits)[["df", "p_value"]].iloc[1], R["comparisons"]["linear"], rtol=1e-5
    )
    simulated = js.anova(*fits, simulations=4000, progress=False)["p_value"].iloc[1]
    assert simulated == pytest.approx(R["comparisons"]["linear"][1], abs=0.03)


def test_anova_refuses_fits_that_are_not_comparable():
    large, data = fit_case("genotype"), load_table("genotype")
    for small, message in [
        (js.fit("Wt ~ Mother", data[1:]), "different rows"),
        (js.fit("log(Wt) ~ Mother", data), "different responses"),
        (js.fit("Wt ~ row", data.assign(row=data.index)), "does not contain row"),
        (js.fit("Wt ~ offset(row)", data.assign(row=data.index)), "offset"),
        (large, "same number of parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.anova(small, large)
    with pytest.raises(ValueError, match=r"does not contain \(1 \| Subject\)"):
        js.anova(
            fit_case("orthodont", "distance ~ 1 + (1 | Subject)"),
            fit_case("orthodont", "distance ~ age * Sex"),
        )
    with pytest.raises(ValueError, match="at least two"):
        js.anova(large)


def test_anova_counts_the_parameters_of_a_dispersion_model():
    small, data = fit_case("whiteside"), load_table("whiteside")
    table = js.anova(small, js.fit(small.formula, data, dispersion="~ Insul")).iloc[1]
    # Each group has a separate line, so the restricted likelihood ratio is Bartlett's statistic.
    df = data.groupby("Insul").size() - 2
    sums = (small.residuals**2).groupby(data["Insul"]).sum()
    expected = df.sum() * np.log(sums.sum() / df.sum()) - df @ np.log(sums / df)
    assert_allclose([table["df"], table["statistic"]], [1, expected], rtol=1e-5)
    assert_allclose(table["p_value"], stats.chi2.sf(expected, 1), rtol=1e-4)


def test_plots_draw_the_reported_values():
    fit, additive = fit_case("orthodont"), fit_case("airquality")
    means = fit.marginal_means("Sex")["estimate"]
    assert_allclose(fit.plot("means").lines[0].get_ydata(), means)
    age, difference = fit.plot("difference").lines[0].get_data()
    assert_allclose(difference, fit.coef["Sex[T.Male]"] + age * fit.coef["age:Sex[T.Male]"])
    correlations = fit.plot("autocorrelation").lines[0].get_ydata()
    assert_allclose(correlations, fit.autocorrelation()["estimate"])
    residuals = additive.plot("covariates", names="Wind").collections[0].get_offsets()
    assert_allclose(residuals, np.c_[load_table("airquality")["Wind"], additive.residuals])
    widths = [bar.get_width() for bar in additive.plot("concurvity").patches]
    assert_allclose(widths, additive.concurvity().to_numpy().T.ravel())
    pyplot.close("all")


def test_invalid_requests_name_the_cause():
    fit, new = fit_case("orthodont"), GRID.assign(Sex="Male")
    for call, message in [
        (lambda: fit.anova(type=1), "type must be 2 or 3"),
        (lambda: fit.marginal_means("sex"), "Sex"),
        (lambda: fit.marginal_means("Subject"), "only in random terms"),
        (lambda: fit.marginal_means("Sex", by="Sex"), "distinct columns"),
        (lambda: fit.marginal_means("Sex", at={"age": []}), "distinct values"),
        (lambda: fit.pairwise("age"), "at="),
        (lambda: fit.pairwise("Sex", adjust="holm"), "tukey"),
        (lambda: fit.contrast(new, new[:2]), "7 rows"),
        (lambda: fit.contrast(new, new, "prediction"), "simultaneous"),
        (lambda: fit.contrast(new, new, random=True), "population"),
        (lambda: fit.sample_posterior(new, 10**12), "limit"),
        (lambda: fit.predict(new), "no column 'Subject'.*random=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("levels", [["0", "1", "2", "3+"], [0, 1, 2, "3+"]])
def test_text_levels_get_an_error_that_offers_a_factor(levels):
    data = pd.DataFrame({"kids": levels * 15, "y": np.sin(np.arange(60))})
    with pytest.raises(ValueError, match=r"'3\+'.*C\(kids\)"):
        js.fit("y ~ kids", data)
    assert js.fit("y ~ C(kids)", data).marginal_means("kids").index.tolist() == levels
