"""The implementations of `FittedModel`, for the results of `js.fit` and `js.ridge`."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.analysis import prediction
from jaxsmooth.analysis.ridge import diagnostics as ridge_diagnostics
from jaxsmooth.analysis.ridge import prediction as ridge_prediction
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import FittedModel, LinearMap, Replication
from jaxsmooth.fitting.ridge.result import RidgeResult
from jaxsmooth.resampling import refitting, ridge_refitting


class FormulaModel(FittedModel):
    """An additive or mixed model."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.encoder, self.frame = estimate.builder.encoder, estimate.builder.table
        self.edf, self.sigma = float(estimate.solution.edf), estimate.sigma
        self.status = Status(int(estimate.solution.status)).label
        self.has_additive_errors = estimate.family.has_additive_errors

    @property
    def coef(self) -> pd.Series:
        spec = self.estimate.builder.spec
        return pd.Series(spec.to_coef @ self.estimate.parameters, spec.coef_names, name="coef")

    @cached_property
    def covariance(self) -> pd.DataFrame:
        spec = self.estimate.builder.spec
        values = spec.to_coef @ self.estimate.covariance @ spec.to_coef.T
        return pd.DataFrame(values, spec.coef_names, spec.coef_names)

    @property
    def se(self) -> pd.Series:
        values = np.sqrt(np.diag(self.covariance).clip(0))
        return pd.Series(values, self.covariance.index, name="se")

    @property
    def fitted(self) -> pd.Series:
        return self.label_rows(self.estimate.mean, "fitted")

    @property
    def residuals(self) -> pd.Series:
        return self.label_rows(self.frame.y - self.estimate.mean, "residuals")

    def compute_deviance_residuals(self) -> np.ndarray:
        return np.sign(self.estimate.innovations) * np.sqrt(self.estimate.deviances.clip(0))

    def compute_deviances(self, eta: np.ndarray) -> np.ndarray:
        return self.estimate.compute_deviances(eta)

    def compute_robust_weights(self) -> np.ndarray | None:
        if self.estimate.family.loss_kind is not LossKind.ROBUST:
            return None
        magnitudes = np.abs(self.compute_deviance_residuals())
        threshold = self.estimate.settings.t * self.sigma
        weights = np.ones_like(magnitudes)
        return np.divide(threshold, magnitudes, out=weights, where=magnitudes > threshold)

    def compute_loo_mse(self) -> float:
        if self.estimate.builder.series is not None:  # the shortcut needs independent errors
            return np.nan
        errors = self.residuals.to_numpy() / (1 - self.estimate.leverage).clip(1e-12)
        return float(np.average(errors**2, weights=self.frame.weights))

    def predict(self, new: Any, scale: str = "response", random: bool = True) -> np.ndarray:
        return prediction.predict(self.estimate, new, scale, random)

    def build_linear_map(self, new: Any, deriv: int = 0, **options: Any) -> LinearMap:
        target = prediction.PredictionTarget(deriv, **options)
        return prediction.build_linear_map(self.estimate, new, target)

    def build_replication(self) -> Replication:
        return refitting.build_replication(self.estimate)


class RidgeModel(FittedModel):
    """A ridge regression."""

    def __init__(self, result: RidgeResult) -> None:
        self.result = result
        self.encoder, self.frame = result.problem.encoder, result.problem.frame
        self.edf, self.sigma, self.status = result.edf, result.sigma, result.status
        self.has_additive_errors = True

    @property
    def coef(self) -> pd.Series:
        return self.result.coef

    @property
    def se(self) -> pd.Series:
        return self.result.se

    @property
    def fitted(self) -> pd.Series:
        return self.result.fitted

    @property
    def residuals(self) -> pd.Series:
        return self.result.residuals

    def compute_deviance_residuals(self) -> np.ndarray:
        return self.residuals.to_numpy() * np.sqrt(self.result.problem.weights)

    def compute_deviances(self, eta: np.ndarray) -> np.ndarray:
        return self.result.problem.weights * (self.frame.y - eta) ** 2

    def compute_robust_weights(self) -> np.ndarray:
        return ridge_diagnostics.tabulate_outliers(self.result)["weight"].to_numpy()

    def compute_loo_mse(self) -> float:
        return ridge_diagnostics.compute_loo_mse(self.result)

    def predict(self, new: Any, scale: str = "response", random: bool = True) -> np.ndarray:
        """The link is the identity and there are no random effects, so neither option matters."""
        return ridge_prediction.predict_response(self.result, new)

    def build_linear_map(self, new: Any, deriv: int = 0, **options: Any) -> LinearMap:
        return self.result.problem.build_linear_map(new, deriv, **options)

    def build_replication(self) -> Replication:
        return ridge_refitting.build_ridge_replication(self.result)
