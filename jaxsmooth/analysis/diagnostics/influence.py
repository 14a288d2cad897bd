"""Empirical influence values: the derivatives of a fit with respect to the row counts."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Influence(NamedTuple):
    """Derivatives ∂θ/∂cᵢ of each estimate θ with respect to the count cᵢ of each row i.

    Deleting row i changes θ by approximately −∂θ/∂cᵢ. The standard errors are those of the
    infinitesimal jackknife, and include the variance due to selecting the penalty.

    Attributes:
        coef: (n, p) derivatives of the coefficients.
        sigma: (n,) derivatives of σ.
        se: (p,) standard errors of the coefficients.
        curve: (n, m) derivatives of the linear predictor at the m rows of `new`, or None.
        curve_se: (m,) standard errors of that linear predictor, or None.
        log_lam: (n, J) derivatives of log λ for a `Fit`, otherwise None.
        k: (n,) derivatives of k for a `RidgeFit`, otherwise None.
    """

    coef: pd.DataFrame
    sigma: pd.Series
    se: pd.Series
    curve: pd.DataFrame | None
    curve_se: pd.Series | None
    log_lam: pd.DataFrame | None = None
    k: pd.Series | None = None


def compute_jackknife_error(effects: np.ndarray, labels: pd.Index) -> pd.Series:
    """Return standard errors (p,) from the influence values (units, p) of independent units."""
    return pd.Series(effects.std(axis=0) * len(effects) ** 0.5, labels, name="se")
