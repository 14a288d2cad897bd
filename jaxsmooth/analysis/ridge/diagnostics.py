"""Diagnostics of a ridge fit: collinearity, errors, the path of k, outliers and influence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsmooth.analysis.diagnostics.influence import Influence, compute_jackknife_error
from jaxsmooth.analysis.ridge.leverage import compute_robust_leverage
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.core.estimation.ridge import stages
from jaxsmooth.core.estimation.ridge.rules import compute_hkb_terms
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.ridge.compiled_functions import differentiate_in_counts
from jaxsmooth.fitting.ridge.problem import check_ridge_options
from jaxsmooth.fitting.ridge.result import RidgeResult

MAX_OUTLIER_BISQUARE_WEIGHT = 0.5  # that of a residual of 2.5 robust scales


class Collinearity(NamedTuple):
    """Diagnostics of the predictors' correlation matrix R. Exact collinearity shows as ∞."""

    eigenvalues: np.ndarray  # descending
    condition_number: float  # the largest eigenvalue over the smallest
    vif: pd.Series  # the diagonal of R⁻¹
    correlation: pd.DataFrame

    def __repr__(self) -> str:
        tables = {
            "Variance inflation": self.vif.to_frame(),
            "Eigenvalues": pd.DataFrame({"eigenvalue": self.eigenvalues}),
        }
        return repr(Summary("Collinearity", {"condition number": self.condition_number}, tables))


def compute_collinearity(result: RidgeResult) -> Collinearity:
    _, eigenvalues, right = result.spectrum.decomposition
    names = result.problem.coef_names[1:]
    return Collinearity(
        np.pad(eigenvalues, (0, len(right) - len(eigenvalues))),
        compute_condition_number(result),
        compute_vif(result),
        pd.DataFrame(right * eigenvalues @ right.T, names, names),
    )


def compute_condition_number(result: RidgeResult) -> float:
    eigenvalues = result.spectrum.decomposition.eigenvalues
    return float(eigenvalues[0] / eigenvalues[-1]) if result.spectrum.is_full_rank else np.inf


def compute_vif(result: RidgeResult) -> pd.Series:
    _, eigenvalues, right = result.spectrum.decomposition
    vif = np.where(result.spectrum.is_aliased, np.inf, right**2 @ (1 / eigenvalues))
    return pd.Series(vif, result.problem.coef_names[1:], name="vif")


def compute_loo_mse(result: RidgeResult) -> float:
    """The mean squared leave-one-out error at the fit's k; for a robust fit, to first order."""
    problem, record = result.problem, result.record
    leverage = result.spectrum.compute_leverage(result.effective_k)
    if leverage.max() > 1 - 1e-12:
        return np.inf
    pseudo_residuals = record["pseudo_response"] - problem.working_design @ record["parameters"]
    errors = result.residuals + pseudo_residuals * leverage / (1 - leverage)
    return float(np.average(errors**2, weights=problem.weights))


def compute_coef_mse(result: RidgeResult) -> float:
    """Σ(λᵢ·A² + k²·αᵢ²)/(λᵢ + k)²: variance plus squared bias, in correlation form."""
    eigenvalues, k = result.spectrum.decomposition.eigenvalues, result.effective_k
    norm, alpha = result.response_norm, _compute_unshrunk_alpha(result)
    se = result.standardize_slopes(result.se.iloc[1:]).to_numpy()
    return float(stages.compute_coef_mse(se, alpha / norm, k, lambda a: a / (eigenvalues + k)))


def compute_k_path(result: RidgeResult) -> pd.Series:
    """The iterates that the Hoerl–Kennard rule computed; under other rules, k alone."""
    if step_count := int(result.record["k_steps"]):
        return tabulate_iterations(result, step_count)["k"]
    return pd.Series([result.k], pd.RangeIndex(1, name="step"), name="k")


def tabulate_iterations(result: RidgeResult, step_count: int) -> pd.DataFrame:
    """The Hoerl–Kennard iterates k₀ to k[`step_count`], without the stopping rule."""
    result.require_unshrunk("The Hoerl–Kennard iteration")
    spectrum, alpha = result.spectrum, _compute_unshrunk_alpha(result)
    variance, path = result.record["unshrunk_sigma"] ** 2, np.zeros(step_count + 2)
    with np.errstate(divide="ignore", over="ignore"):
        for step in range(step_count + 1 if variance else 0):
            slopes = spectrum.shrink_coefficients(alpha, path[step])
            path[step + 1] = np.divide(*compute_hkb_terms(slopes, variance))
    k = pd.Series(path[1:], pd.RangeIndex(step_count + 1, name="step"))
    return pd.DataFrame({"k": k, "growth": k / k.shift() - 1})


def compute_trace(
    result: RidgeResult, ks: Sequence[float] | None, standardized: bool
) -> pd.DataFrame:
    """The coefficients at each of `ks`. Only `estimator="huber"` is refitted at each."""
    problem = result.problem
    grid = np.logspace(-5, 2, 57) if ks is None else np.ravel(ks).astype(float)
    for k in grid:
        check_ridge_options(k, problem.estimator, problem.t)
    if problem.estimator == "huber":
        parameters = np.array([problem.fit(k)["parameters"] for k in grid])
    else:
        parameters = result.spectrum.compute_coefficients(result.record["pseudo_response"], grid)
    index = pd.Index(grid, name="k")
    table = pd.DataFrame(problem.to_coefficients(parameters), index, problem.coef_names)
    return result.standardize_slopes(table.iloc[:, 1:]) if standardized else table


def tabulate_outliers(result: RidgeResult) -> pd.DataFrame:
    """Each row's box-plot flag, robust weight and robust leverage. Least squares uses "huber"."""
    problem = result.problem
    record = result.record if problem.is_robust else problem.fit(result.k, "huber")
    y, weights = problem.frame.y, record["robust_weights"]
    lower_quartile, upper_quartile = np.quantile(y, [0.25, 0.75])
    margin = 1.5 * (upper_quartile - lower_quartile)
    leverage = compute_robust_leverage(problem.working_design[:, 1:])
    columns = {
        "response": y,
        "residual": result.residuals.to_numpy(),
        "beyond_fences": (y < lower_quartile - margin) | (y > upper_quartile + margin),
        "weight": weights,
        "downweighted": weights < (MAX_OUTLIER_BISQUARE_WEIGHT if problem.rejects_rows else 1),
        "leverage": leverage.values,
        "high_leverage": leverage.is_high,
    }
    return pd.DataFrame(columns, problem.frame.index)


def compute_influence(result: RidgeResult, new: Data | None) -> Influence:
    """The derivatives of the coefficients, k, σ and predictions at `new` in each row's count."""
    problem, index = result.problem, result.problem.frame.index
    derivatives = problem.call_compiled(differentiate_in_counts)[: len(index)]
    coef = pd.DataFrame(problem.to_coefficients(derivatives[:, :-2]), index, problem.coef_names)
    curve = curve_se = None
    if new is not None:
        linear_map = problem.build_linear_map(new)
        # The offset is NaN at rows with missing values.
        curve_derivatives = derivatives[:, :-2] @ linear_map.matrix.T + 0 * linear_map.offset
        curve = pd.DataFrame(curve_derivatives, index, linear_map.index)
        curve_se = compute_jackknife_error(curve_derivatives, linear_map.index)
    k = pd.Series(derivatives[:, -2], index, name="k")
    sigma = pd.Series(derivatives[:, -1], index, name="sigma")
    se = compute_jackknife_error(coef.to_numpy(), coef.columns)
    return Influence(coef, sigma, se, curve, curve_se, k=k)


def _compute_unshrunk_alpha(result: RidgeResult) -> np.ndarray:
    """The canonical coefficients at k = 0; without that fit, those of the pseudo-response."""
    problem, record = result.problem, result.record
    y = record["pseudo_response"]
    if result.has_unshrunk:
        y = problem.working_design @ record["unshrunk"]
    return result.spectrum.compute_canonical_coefficients(y)
