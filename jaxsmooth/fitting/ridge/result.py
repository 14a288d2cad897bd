"""A fitted ridge regression: its problem, its record, and the estimates in the data's units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.ridge.problem import RidgeProblem
from jaxsmooth.fitting.ridge.spectrum import Spectrum


@dataclass(frozen=True, eq=False)
class RidgeResult:
    """`record` is the output of `compiled_functions.fit` for `problem`, without padded rows."""

    problem: RidgeProblem
    record: dict[str, np.ndarray]

    @classmethod
    def from_problem(cls, problem: RidgeProblem) -> Self:
        return cls(problem, problem.fit())

    @property
    def k(self) -> float:
        return float(self.record["lam"][0])

    @property
    def effective_k(self) -> float:
        """The k at which least squares on the pseudo-response gives this fit."""
        return float(self.record["effective_k"])

    @property
    def sigma(self) -> float:
        return float(self.record["sigma"])

    @property
    def edf(self) -> float:
        return float(self.record["edf"])

    @property
    def status(self) -> str:
        return Status(int(self.record["status"])).label

    @property
    def coef(self) -> pd.Series:
        values = self.problem.to_coefficients(self.record["parameters"])
        return pd.Series(values, self.problem.coef_names, name="coef")

    @property
    def se(self) -> pd.Series:
        values = self.record["se"] / self.problem.column_scale
        return pd.Series(values, self.problem.coef_names, name="se")

    @cached_property
    def fitted(self) -> pd.Series:
        values = self.problem.working_design @ self.record["parameters"] + self.problem.offset
        return pd.Series(values, self.problem.frame.index, name="fitted")

    @property
    def residuals(self) -> pd.Series:
        return (self.problem.frame.y - self.fitted).rename("residual")

    @property
    def robust_weights(self) -> pd.Series:
        return pd.Series(self.record["robust_weights"], self.problem.frame.index, name="weight")

    @cached_property
    def spectrum(self) -> Spectrum:
        """The predictors, with the row weights that define the fit's correlation form."""
        problem = self.problem
        if not problem.rejects_rows:
            return problem.spectrum
        return Spectrum(problem.spectrum.X, problem.weights * self.record["robust_weights"])

    @cached_property
    def response_norm(self) -> float:
        """The weighted norm of the centered response, or 1 if the response is constant."""
        y, weights = self.problem.frame.y - self.problem.offset, self.spectrum.weights
        y = np.where(weights > 0, y, 0)
        return float(np.sqrt(weights @ (y - np.average(y, weights=weights)) ** 2)) or 1.0

    @property
    def has_unshrunk(self) -> bool:
        """Whether the fit at k = 0 exists."""
        return bool(np.isfinite(self.record["unshrunk"]).all())

    def require_unshrunk(self, feature: str) -> None:
        if not self.has_unshrunk:
            cause = self.problem.describe_rank_deficiency()
            raise ValueError(f"{feature} needs the fit at k = 0, but {cause}")

    def standardize_slopes(self, slopes: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
        """`slopes` (..., p), converted from the data's units to correlation form."""
        return slopes * (self.spectrum.norm * self.problem.column_scale[1:] / self.response_norm)
