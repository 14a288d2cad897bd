"""The summary of a ridge fit."""

import pandas as pd

from jaxsmooth.analysis.ridge import diagnostics
from jaxsmooth.analysis.ridge.prediction import compute_interval
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.fitting.ridge.result import RidgeResult

TITLES = {
    "least-squares": "Ridge regression",
    "silvapulle": "Robust ridge regression (Silvapulle)",
    "huber": "Huber ridge regression",
    "mm": "Robust ridge regression (MM)",
}
LEVERAGE_NOTE = (
    "Rows of high leverage: {count:,} ({labels}). Huber's loss does not bound their influence, so "
    'they can move this fit and keep a weight of 1. Compare it with estimator="mm".'
)
MAX_LISTED_ROWS = 10
INTERVAL_NOTES = {
    "unshrunk": "The {level:g}% intervals are those of k = 0, since shrinkage adds bias.",
    "bayesian": "The {level:g}% intervals are Bayesian, since k = 0 has no solution.",
}
STATUS_NOTES = {
    "k-fallback": "The Hoerl–Kennard iteration diverged, so k is its first value, HKB's.",
    "boundary": "k is at an end of its range, or the robust scale is 0.",
}


def summarize_ridge(model: FittedModel, result: RidgeResult, level: float) -> Summary:
    problem, interval = result.problem, compute_interval(result, level=level)
    facts: dict[str, object] = {
        "formula": problem.encoder.formula.text,
        "rows": problem.frame.n,
        "k": (result.k, f"({problem.rule})"),
        "edf": result.edf,
        "robust scale" if problem.is_robust else "sigma": result.sigma,
        "mean squared residual": model.compute_mse(),
        "leave-one-out error": diagnostics.compute_loo_mse(result),
        "MSE of standardized coefficients": diagnostics.compute_coef_mse(result),
        "condition number": diagnostics.compute_condition_number(result),
        "status": result.status,
    }
    coefficients = pd.DataFrame({"estimate": result.coef, "se": result.se}).assign(
        lower=interval["lower"],
        upper=interval["upper"],
        standardized=result.standardize_slopes(result.coef.iloc[1:]),
        vif=diagnostics.compute_vif(result),
    )
    tables = {"Coefficients": coefficients}
    if step_count := int(result.record["k_steps"]):
        tables["Hoerl–Kennard iteration"] = diagnostics.tabulate_iterations(result, step_count)
    notes = [INTERVAL_NOTES[interval.attrs["method"]].format(level=100 * level)]
    notes += [STATUS_NOTES[result.status]] if result.status in STATUS_NOTES else []
    if problem.is_robust:
        rows = diagnostics.tabulate_outliers(result)
        outliers = rows.query("downweighted").drop(columns=["downweighted", "high_leverage"])
        loss_name = "bisquare" if problem.rejects_rows else "Huber"
        tables[f"Lowest {loss_name} weights"] = outliers.nsmallest(MAX_LISTED_ROWS, "weight")
        if problem.rejects_rows:
            facts["rows rejected"] = int((rows["weight"] == 0).sum())
        else:
            facts["Huber threshold"] = problem.t
            notes += _describe_leverage(rows.query("high_leverage")["leverage"])
        facts["rows downweighted"] = len(outliers)
    return Summary(TITLES[problem.estimator], facts, tables, notes)


def _describe_leverage(leverage: pd.Series) -> list[str]:
    """A note on the rows of high `leverage`, if there are any."""
    labels = [str(label) for label in leverage.nlargest(MAX_LISTED_ROWS).index]
    labels += ["…"] * (len(leverage) > MAX_LISTED_ROWS)
    return [LEVERAGE_NOTE.format(count=len(leverage), labels=", ".join(labels))] if labels else []
