"""The attributes that `Bootstrap` and `Jackknife` share."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from jaxsmooth.models.immutable import Immutable
from jaxsmooth.resampling.replicates import Refits

RefitsType = TypeVar("RefitsType", bound=Refits)


class Replicates(Immutable, Generic[RefitsType]):
    """B refits of `fit`. Those that failed contain NaN, and `status` gives the cause.

    Results can be gigabytes, so arrays are read-only views and DataFrames are shallow copies.
    """

    def __init__(self, fit: Any, refits: RefitsType) -> None:
        self.fit, self._refits, self._fitted_model = fit, refits, refits.model

    def __len__(self) -> int:
        return len(self._refits)

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, (B, p)."""
        return self._refits.coef

    @property
    def lam(self) -> pd.DataFrame:
        """The smoothing parameters, or ridge's k, (B, J)."""
        return self._refits.get_table("lam", self._refits.replication.lam_names)

    @property
    def components(self) -> pd.DataFrame:
        """The variance components, (B, c)."""
        return self._refits.get_table("components", self._refits.replication.component_names)

    @property
    def edf(self) -> np.ndarray:
        """The effective degrees of freedom, (B,)."""
        return self._refits.records["edf"].view()

    @property
    def sigma(self) -> np.ndarray:
        """The error standard deviation or robust scale, (B,)."""
        return self._refits.records["sigma"].view()

    @property
    def status(self) -> np.ndarray:
        """Labels such as "converged", as in `fit.status`, (B,)."""
        return self._refits.status_labels.view()

    @property
    def status_counts(self) -> pd.Series:
        """The number of refits with each status."""
        return self._refits.count_statuses()

    @property
    def failed(self) -> np.ndarray:
        """Whether each refit failed, (B,). A variance of zero or a fallback k is not a failure."""
        return self._refits.failed

    def predict(self, new: Any, **options: Any) -> np.ndarray:
        """Compute `fit.predict(new)` for each refit.

        Args:
            new: m rows of predictors.
            **options: `scale` and `random`, as in `Fit.predict`.

        Returns:
            The predictions, (B, m).
        """
        return self._refits.predict(new, **options)
