"""The summary of an additive or mixed model."""

import numpy as np
import pandas as pd

from jaxsmooth.analysis import term_tests
from jaxsmooth.analysis.criterion import compute_aic, is_marginal
from jaxsmooth.analysis.diagnostics.goodness_of_fit import compute_goodness_of_fit
from jaxsmooth.analysis.dispersion import summarize_dispersion
from jaxsmooth.analysis.small_sample import build_inference
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.analysis.variances import profile
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import FittedModel

STATUS_NOTES = {
    "boundary": 'The status "boundary" is a valid solution, not a failure: a parameter is at an '
    "end of its range. Mostly a variance is 0, so that a smooth is a line or a random term adds "
    "nothing, or a correlation is ±1.",
    "not-converged": "The fit did not converge, so do not rely on these figures.",
    "separated": "Some coefficients have no finite estimate, so their inference is invalid.",
}


def summarize_fit(model: FittedModel, estimate: Estimate) -> Summary:
    settings, builder, family = estimate.settings, estimate.builder, estimate.settings.family
    facts: dict[str, object] = {
        "formula": model.encoder.formula.text,
        "family": family.name + f" ({family.link_function.name} link)" * (len(family.links) > 1),
        "method": settings.describe_method(),
        "rows": builder.table.n,
        **{f"levels of {term.group}": len(term.levels) for term in builder.random.terms},
        "edf": model.edf,
    }
    goodness = compute_goodness_of_fit(estimate)
    facts["residual df"] = goodness.residual_df
    if (correlation := builder.encoder.formula.correlation) is not None:
        facts["errors"] = f"AR(1) in {correlation.description}"
    if family.has_additive_errors:
        facts[family.sigma_label] = model.sigma
        facts["mean squared residual"] = model.compute_mse()
    else:
        facts["deviance"] = float(estimate.deviances.sum())
        facts |= {} if family.dispersion is None else {"dispersion": estimate.dispersion}
    facts["null deviance"] = goodness.null_deviance
    facts["deviance explained"] = goodness.deviance_explained
    if family.loss_kind is not LossKind.CALIBRATED:  # a quantile does not estimate the mean
        facts |= {"R²": goodness.r_squared, "adjusted R²": goodness.adjusted_r_squared}
    facts |= {name: float(value) for name, value in family.parameters.items()}
    if family.has_likelihood:
        facts[("" if settings.method == "ml" else "restricted ") + "log-likelihood"] = float(
            estimate.solution.loglik
        )
        facts[("marginal " if is_marginal(estimate) else "") + "AIC"] = compute_aic(estimate)
    facts["status"] = model.status

    components = profile.build_component_table(estimate, None).set_index(["group", "name"])
    if not estimate.has_variance_components:
        components = components[:0]
    tables = {"Parametric coefficients": _tabulate_coefficients(model, estimate)}
    if any(columns.stop - columns.start > 1 for columns in model.encoder.fixed_terms.values()):
        tables["Parametric terms (type 3)"] = term_tests.build_parametric_table(estimate)
    tables |= {
        "Smooth terms": term_tests.build_term_table(estimate),
        "Variance components": components,
    }
    notes = [STATUS_NOTES[model.status]] if model.status in STATUS_NOTES else []
    notes += settings.notes
    if builder.spec.components:
        notes.append("A smooth's p-value tests that it is zero, and is approximate: λ is fixed.")
    if builder.has_dependent_rows:
        notes.append("The tests' df are Satterthwaite's.")
    if builder.random.terms:
        notes.append("R² and the deviance are those of fitted values with the random effects.")
    sigma_facts, sigma_tables, sigma_notes = summarize_dispersion(estimate)
    facts, tables, notes = facts | sigma_facts, tables | sigma_tables, notes + sigma_notes
    kind = "Additive " * bool(builder.spec.components) + "mixed " * bool(builder.random.terms)
    return Summary(f"{kind or 'Parametric '}model".capitalize(), facts, tables, notes)


def _tabulate_coefficients(model: FittedModel, estimate: Estimate) -> pd.DataFrame:
    rows = slice(len(model.encoder.fixed_names))
    tests = build_inference(estimate).test_coefficients(estimate.builder.spec.to_coef[rows])
    coef = model.coef.iloc[rows]
    table = pd.DataFrame({"estimate": coef.to_numpy(), **tests._asdict()}, coef.index)
    table.attrs["statistic"] = "z" if np.isinf(tests.df).all() else "t"
    return table
