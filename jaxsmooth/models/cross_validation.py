"""`CrossValidation`: the result of `fit.cross_validate()`."""

from __future__ import annotations

from typing import Self

import pandas as pd

from jaxsmooth.analysis.summary import Summary
from jaxsmooth.models.immutable import copy_result
from jaxsmooth.models.replicates import Replicates
from jaxsmooth.resampling.studies.cross_validation import FoldRefits
from jaxsmooth.serialization.storage import Saved


class CrossValidation(Replicates[FoldRefits], Saved, kind="cross-validation"):
    """The K refits of `fit.cross_validate()`. Refit k omits the rows where `folds` is k."""

    @property
    def folds(self) -> pd.Series:
        """The fold of each row, (n,)."""
        return self._fitted_model.label_rows(self._refits.codes, "fold")

    @property
    def predictions(self) -> pd.Series:
        """Each row's mean under the refit that omits it, (n,); NaN if that refit failed."""
        return self._fitted_model.label_rows(self._refits.predictions, "predictions")

    @property
    def residuals(self) -> pd.Series:
        """The response minus `predictions`, (n,)."""
        model = self._fitted_model
        return model.label_rows(model.frame.y - self._refits.predictions, "residuals")

    @property
    def scores(self) -> pd.DataFrame:
        """Each fold's "rows", total "weight", "mse" and "mean_deviance", (K, 4)."""
        return copy_result(self._refits.scores)

    @property
    def mse(self) -> float:
        """The weighted mean of the squared `residuals`."""
        return float(self._refits.pooled_scores.at["mse", "estimate"])

    @property
    def mse_se(self) -> float:
        """The standard error of `mse`, from the variation among folds."""
        return float(self._refits.pooled_scores.at["mse", "se"])

    @property
    def mean_deviance(self) -> float:
        """The held-out deviance per row, at the dispersion of the fit to all rows."""
        return float(self._refits.pooled_scores.at["mean_deviance", "estimate"])

    @property
    def mean_deviance_se(self) -> float:
        """The standard error of `mean_deviance`, from the variation among folds."""
        return float(self._refits.pooled_scores.at["mean_deviance", "se"])

    def summary(self) -> Summary:
        """Summarize the cross-validation.

        Returns:
            A printable summary of the scores, the folds and any failures.
        """
        return self._refits.summarize()

    def __repr__(self) -> str:
        details = f"{len(self):,} folds, {self.failed.sum():,} failed, mse {self.mse:.4g}"
        return f"<CrossValidation: {details}>"

    def _dump_state(self) -> dict:
        return {"fit": self.fit, "records": self._refits.records, "codes": self._refits.codes}

    @classmethod
    def _load_state(cls, state: dict) -> Self:
        model = state["fit"]._fitted_model
        refits = FoldRefits(model, model.build_replication(), state["records"], state["codes"])
        return cls(state["fit"], refits)
