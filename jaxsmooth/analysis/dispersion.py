"""Predictions and tables of a fit's model for log σ."""

import numpy as np
import pandas as pd

from jaxsmooth.core.numerics.distributions import MAX_DF, compute_f_tail
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.dispersion import describe_dispersion
from jaxsmooth.fitting.estimate import Estimate

AUTOMATIC_SCALE_NOTE = (
    "The residuals' scale varies, so the robust scale is a smooth function of the predictors, and "
    'the figure above is its geometric mean. dispersion="~ 1" gives a constant scale.'
)


def predict_sigma(estimate: Estimate, new: Data | None) -> np.ndarray:
    """The errors' standard deviation at unit weight in each row of `new`."""
    if not estimate.family.has_additive_errors:
        raise ValueError(
            f"predict_sigma needs additive errors. In the {estimate.family.name} family the "
            'variance follows the mean; use interval(kind="prediction").'
        )
    builder, solution = estimate.builder.dispersion or estimate.builder, estimate.solution.log_sigma
    frame = builder.table if new is None else builder.encoder.encode(new, random=False)
    sigma = np.full(frame.n, estimate.sigma)
    if solution is not None:
        sigma *= solution.compute_sigma_ratios(builder.spec.build_design(frame), frame.offset)
    return sigma if frame.missing is None else np.where(frame.missing, np.nan, sigma)


def predict_variance_ratios(estimate: Estimate, new: Data | None) -> np.ndarray:
    """Each row's error variance over `estimate.sigma`², (m,); a scalar 1 for constant noise."""
    if not estimate.has_varying_sigma or estimate.sigma == 0:
        return np.ones(())
    return (predict_sigma(estimate, new) / estimate.sigma) ** 2


def count_dispersion_parameters(estimate: Estimate) -> float:
    """The effective degrees of freedom of log σ, without its intercept."""
    solution = estimate.solution.log_sigma
    return 0.0 if solution is None else float(solution.edf) - 1


def build_coefficient_table(estimate: Estimate) -> pd.DataFrame:
    """The coefficients of the formula for log σ, with Wald tests."""
    builder, solution = estimate.builder.dispersion, estimate.solution.log_sigma
    if builder is None or solution is None:
        raise ValueError("This fit has no dispersion= formula, so log σ has no coefficients")
    to_coef = builder.spec.to_coef
    coef = to_coef @ solution.coefs.dense
    with np.errstate(divide="ignore"):
        coef[0] += np.log(estimate.sigma) - solution.center
    se = np.sqrt(np.sum(to_coef @ solution.covariance * to_coef, axis=1))
    statistic = coef / se
    p_value = compute_f_tail(statistic.clip(-1e100, 1e100) ** 2, 1, MAX_DF)
    columns = {"estimate": coef, "se": se, "statistic": statistic, "p_value": p_value}
    return pd.DataFrame(columns, builder.spec.coef_names)


def summarize_dispersion(
    estimate: Estimate,
) -> tuple[dict[str, object], dict[str, pd.DataFrame], list[str]]:
    """The facts, tables and notes that a summary adds for a σ that varies."""
    builder, solution = estimate.builder.dispersion, estimate.solution.log_sigma
    if solution is None or not estimate.has_varying_sigma:
        return {}, {}, []
    sigma = predict_sigma(estimate, None)
    facts: dict[str, object] = {
        "edf of log σ": float(solution.edf),
        "range of σ": f"{sigma.min():.4g} to {sigma.max():.4g}",
    }
    if builder is None:
        return facts, {}, [AUTOMATIC_SCALE_NOTE]
    spec = builder.spec
    shrinkage = np.diag(solution.covariance) * (np.exp(solution.selected.params) @ spec.diagonals)
    edf = {part.label: np.sum(1 - shrinkage[part.start : part.stop]) for part in spec.components}
    tables = {
        "Coefficients of log σ": build_coefficient_table(estimate)[
            : len(builder.encoder.fixed_names)
        ],
        "Smooth terms of log σ": pd.Series(edf, dtype=float).rename_axis("term").to_frame("edf"),
    }
    note = f"The {estimate.family.sigma_label} above is the geometric mean of σ over the rows."
    return {"dispersion": describe_dispersion(builder)} | facts, tables, [note]
