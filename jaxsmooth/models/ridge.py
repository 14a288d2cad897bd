"""`js.ridge`: ridge regression and its robust forms, from a formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxsmooth.analysis.diagnostics.influence import Influence
from jaxsmooth.analysis.ridge import diagnostics, prediction
from jaxsmooth.analysis.ridge.diagnostics import Collinearity
from jaxsmooth.analysis.ridge.summary import summarize_ridge
from jaxsmooth.analysis.summary import Summary
from jaxsmooth.data.columns import Data
from jaxsmooth.data.encoder import Encoder, Weights
from jaxsmooth.data.label_checks import check_levels
from jaxsmooth.fitting.ridge.problem import RidgeProblem, check_ridge_options
from jaxsmooth.fitting.ridge.result import RidgeResult
from jaxsmooth.models.base import BaseFit
from jaxsmooth.models.immutable import cached_result
from jaxsmooth.resampling.fitted_models import RidgeModel
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder
from jaxsmooth.serialization.storage import Saved


def ridge(
    formula: str,
    data: Data,
    k: float | str = "hoerl-kennard",
    estimator: str = "least-squares",
    t: float = 1.5,
    weights: Weights = None,
) -> RidgeFit:
    """Fit a ridge regression with an unpenalized intercept.

    In correlation form, with R = X'X, the least-squares slopes are β = (R + kI)⁻¹X'y.

    Args:
        formula: Linear terms, factors and offsets, such as `"y ~ a + b + C(f)"`.
        data: A data frame, or a mapping from names to columns of shape (n,).
        k: A number, at least 0, or a rule that selects it: "hoerl-kennard", "hkb",
            "lawless-wang", "kibria", "gcv", "loocv" or "reml".
        estimator: "least-squares"; "silvapulle", which shrinks Huber's M-estimate; "huber",
            which minimizes Huber's loss plus the penalty; or "mm", which shrinks an MM-estimate
            and so also resists outliers in the predictors.
        t: Huber's threshold, in robust standard deviations. "mm" does not use it.
        weights: Precisions, as a column name or an array of shape (n,).

    Returns:
        The fitted model.

    Raises:
        ValueError: If the predictors are collinear and `k` needs the fit at k = 0.

    Example:
        >>> from jaxsmooth import datasets
        >>> ridge("Employed ~ .", datasets.load("longley"), k=0.01).coef.shape
        (7,)
    """
    check_ridge_options(k, estimator, t)
    k = k if isinstance(k, str) else float(k)
    encoder, frame = Encoder.from_data(formula, data, weights)
    check_levels(encoder)
    return RidgeFit(RidgeResult.from_problem(RidgeProblem(encoder, frame, k, estimator, float(t))))


class RidgeFit(BaseFit, Saved, kind="ridge"):
    """The result of `js.ridge`, for n rows and p predictors.

    Attributes:
        formula: The formula's text.
        estimator: "least-squares", "silvapulle", "huber" or "mm".
        t: Huber's threshold.
        rule: The rule that selected `k`, or "fixed".
        k: The ridge parameter, in correlation form.
        sigma: The error standard deviation, or the robust scale, in the data's units.
        edf: The effective degrees of freedom, including the intercept.
        status: "converged", "boundary" or "k-fallback".
    """

    def __init__(self, result: RidgeResult) -> None:
        super().__init__(RidgeModel(result))
        problem = result.problem
        self._result, self._problem = result, problem
        self.estimator, self.t, self.rule = problem.estimator, problem.t, problem.rule
        self.k = result.k

    @property
    def standardized_coef(self) -> pd.Series:
        """The slopes in correlation form, (p,)."""
        return self._result.standardize_slopes(self.coef.iloc[1:])

    @property
    def standardized_se(self) -> pd.Series:
        """The standard errors of `standardized_coef`, (p,)."""
        return self._result.standardize_slopes(self.se.iloc[1:])

    @cached_result
    def robust_weights(self) -> pd.Series:
        """Each row's Huber or bisquare weight, (n,); ones under least squares."""
        return self._result.robust_weights

    @cached_property
    def coef_mse(self) -> float:
        """The estimated variance plus squared bias of `standardized_coef`, summed."""
        return diagnostics.compute_coef_mse(self._result)

    @cached_result
    def k_path(self) -> pd.Series:
        """The Hoerl–Kennard iterates k₀, k₁, … up to the stop; under other rules, k alone."""
        return diagnostics.compute_k_path(self._result)

    def iterations(self, steps: int = 5) -> pd.DataFrame:
        """Run the Hoerl–Kennard iteration kⱼ₊₁ = p·σ²/β(kⱼ)'β(kⱼ) without its stopping rule.

        Args:
            steps: The number of steps after k₀.

        Returns:
            `steps` + 1 rows, with the columns "k" and "growth", which is kⱼ/kⱼ₋₁ − 1.
        """
        return diagnostics.tabulate_iterations(self._result, steps)

    def collinearity(self) -> Collinearity:
        """Diagnose collinearity among the predictors.

        Returns:
            The `eigenvalues` (p,), `condition_number`, `vif` (p,) and `correlation` (p, p).
        """
        return diagnostics.compute_collinearity(self._result)

    def trace(self, ks: Sequence[float] | None = None, standardized: bool = True) -> pd.DataFrame:
        """Compute the ridge trace. `estimator="huber"` is refitted at each k.

        Args:
            ks: The values of k, (m,). The default is 57 log-spaced values from 1e-5 to 100.
            standardized: Whether to use correlation form instead of the data's units.

        Returns:
            A row for each k: the slopes (m, p) if `standardized`, else all of `coef` (m, p + 1).
        """
        return diagnostics.compute_trace(self._result, ks, standardized)

    def outliers(self) -> pd.DataFrame:
        """Flag outliers by the box plot's fences, the robust weights and the robust leverage.

        The weights of a least-squares fit are those that `estimator="huber"` gives at its k.

        Returns:
            n rows, with "response", "residual", "beyond_fences", "weight", "downweighted",
            "leverage" and "high_leverage".
        """
        return diagnostics.tabulate_outliers(self._result)

    def influence(self, new: Data | None = None) -> Influence:
        """Differentiate the fit in each row's count, without refitting.

        Args:
            new: m rows at which to differentiate the predictions too.

        Returns:
            The derivatives `coef` (n, p + 1), `k` (n,), `sigma` (n,) and `curve` (n, m), and the
            infinitesimal-jackknife standard errors `se` (p + 1,) and `curve_se` (m,).
        """
        return diagnostics.compute_influence(self._result, new)

    def predict(self, new: Data | None = None) -> np.ndarray:
        """Predict the mean response.

        Args:
            new: m rows of predictors. The default is the fitted data.

        Returns:
            The predictions, (m,); NaN where a predictor is missing.
        """
        return self._fitted_model.predict(new)

    def interval(
        self,
        new: Data | None = None,
        kind: str = "confidence",
        level: float = 0.95,
        deriv: int = 0,
        *,
        method: str | None = None,
    ) -> pd.DataFrame:
        """Compute intervals for predictions, or for the coefficients.

        Args:
            new: m rows of predictors. Without it, the intervals are for the p + 1 coefficients.
            kind: "confidence"; "prediction", for a new response of weight 1; or "simultaneous",
                Scheffé's band.
            level: The coverage probability.
            deriv: Must be 0: a linear model's derivatives are its coefficients.
            method: "unshrunk" gives the table of k = 0, which is free of shrinkage bias, and is
                the default if that fit exists. "bayesian" is centered on the ridge estimate.

        Returns:
            The columns "estimate", "se", "lower" and "upper", with the method in `attrs["method"]`.
        """
        return prediction.compute_interval(self._result, new, kind, level, deriv, method)

    def refit(self, data: Data, weights: Weights = None) -> RidgeFit:
        """Fit the same model to other data, estimating the standardization, scale and k again.

        Args:
            data: Rows with the formula's variables.
            weights: Precisions, as a column name or an array with an entry for each row.

        Returns:
            The new fit.
        """
        encoder, frame = self._problem.encoder.encode_for_refit(data, weights)
        problem = replace(self._problem, encoder=encoder, frame=frame)
        return RidgeFit(RidgeResult.from_problem(problem))

    def summary(self, level: float = 0.95) -> Summary:
        """Summarize the fit.

        Args:
            level: The coverage probability of the coefficients' intervals.

        Returns:
            A printable summary, with its data frames in `tables`.
        """
        return summarize_ridge(self._fitted_model, self._result, level)

    def plot(self, *args: Any, **options: Any) -> Any:
        """Call `jaxsmooth.plot.ridge` on this fit, with `args` and `options`."""
        from jaxsmooth import plot

        return plot.ridge(self, *args, **options)

    def __repr__(self) -> str:
        return f"<RidgeFit: {self.formula}, {self.estimator}, k = {self.k:.4g}, {self.status}>"

    def _dump_state(self) -> dict[str, Any]:
        options = schema.RIDGE_OPTIONS.dump(self._problem)
        data = {"encoder": dump_encoder(self._problem.encoder), "frame": self._problem.frame.frame}
        return {**data, "options": options, "record": self._result.record}

    @classmethod
    def _load_state(cls, state: dict[str, Any]) -> Self:
        options = schema.RIDGE_OPTIONS.load(state["options"])
        check_ridge_options(**options)
        encoder, frame = load_encoder(state["encoder"]).encode_for_refit(state["frame"])
        return cls(RidgeResult(RidgeProblem(encoder, frame, **options), state["record"]))
