"""The interface between a fit and the resampling and plotting code.

n is the number of rows, and N is `get_padded_size(n)`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
from jax.tree_util import Partial

if TYPE_CHECKING:
    from scipy.sparse import sparray

    from jaxsmooth.data.encoder import Encoder
    from jaxsmooth.data.model_frame import ModelFrame
    from jaxsmooth.fitting.linearization import Linearization


class FittedModel(Protocol):
    """A fit of any estimator. Implementations inherit from it; callers never test their type."""

    encoder: Encoder
    frame: ModelFrame
    edf: float
    sigma: float
    status: str
    has_additive_errors: bool

    @property
    @abstractmethod
    def coef(self) -> pd.Series:
        """The coefficients that users see, without random effects."""

    @property
    @abstractmethod
    def se(self) -> pd.Series:
        """The standard errors of `coef`."""

    @property
    @abstractmethod
    def fitted(self) -> pd.Series:
        """The fitted means, (n,)."""

    @property
    @abstractmethod
    def residuals(self) -> pd.Series:
        """The response minus `fitted`, (n,)."""

    @abstractmethod
    def compute_deviance_residuals(self) -> np.ndarray:
        """Signed roots of the rows' deviances, (n,); √weight·residual for additive errors."""

    @abstractmethod
    def compute_deviances(self, eta: np.ndarray) -> np.ndarray:
        """The rows' deviances at the linear predictor `eta` (n,), and at the fitted dispersion."""

    @abstractmethod
    def compute_robust_weights(self) -> np.ndarray | None:
        """Each row's Huber weight, (n,), or None if the estimator defines none."""

    @abstractmethod
    def compute_loo_mse(self) -> float:
        """The weighted mean squared leave-one-out error at the fitted penalty."""

    @abstractmethod
    def predict(self, new: Any, scale: str = "response", random: bool = True) -> np.ndarray:
        """The mean at the m rows of `new`, (m,); NaN where a predictor is missing."""

    @abstractmethod
    def build_linear_map(self, new: Any, deriv: int = 0, **options: Any) -> LinearMap:
        """The map from any record of `build_replication` to its predictions at `new`."""

    @abstractmethod
    def build_replication(self) -> Replication:
        """The pure functions and arrays that refit this model and simulate from it."""

    def compute_mse(self) -> float:
        """The weighted mean squared residual."""
        return float(np.average(self.residuals.to_numpy() ** 2, weights=self.frame.weights))

    def label_rows(self, values: np.ndarray, name: str) -> pd.Series:
        """A copy of `values` (n,), with the index of the fitted rows."""
        return pd.Series(values, self.frame.index, name=name, copy=True)


@dataclass(frozen=True)
class Replication:
    """How to refit one model on resampled data.

    `refit(y, counts, targets=None)` is one replicate in pure JAX, with `y` and `counts` of shape
    (N,). Whichever of the two is batched determines the factorization. It returns a record:

    - "parameters" (p,): well-conditioned working coefficients; "lam" (J,); "edf", "sigma", "status"
    - where the model has them, "effects" (r,), the predicted random effects; "components" (c,), the
      variance components; "unshrunk" (p,), ridge's fit at k = 0
    - given `targets` (t, p), "se" (t,): the standard errors of `targets` times "unshrunk" if that
      is present, else times "parameters"

    With one grouping factor, counts that are constant within groups mean that many separate copies
    of the group. With several, counts may only be 0 or 1.
    """

    table: ModelFrame
    refit: Partial
    refit_subset: Partial  # as `refit`, for counts of 0 and 1 that may split groups
    coef_map: np.ndarray  # fit.coef = coef_map @ parameters
    coef_names: list[str]
    lam_names: list[str]
    component_names: list[str]
    estimate: dict[str, np.ndarray]  # the record of the fit itself
    bias_covariance: np.ndarray | None  # (p, p), to add to the replicates' covariance
    # Fitted values and leverages (n,), without random effects; None if errors are not additive.
    residual_model: Callable[[], tuple[np.ndarray, np.ndarray]] | None
    linearization: Callable[[], Linearization]  # of "unshrunk" if present, else "parameters"
    simulate: Partial  # key -> y (N,) from the fitted model, random effects redrawn
    groups: dict[str, np.ndarray]  # grouping factor -> codes (n,)
    default_scheme: str
    uses_cross_validation: bool  # GCV or leave-one-out CV selected the penalty
    floats_per_replicate: int  # working memory of one refit
    has_variable_step_count: bool = False  # a few searches take many more steps than the rest
    is_robust: bool = False  # Huber loss: residuals are resampled without subtracting their mean
    # Counts that sum to n give the fit of as many times the precision weights. That holds for least
    # squares, binomial and Poisson fits, unless leave-one-out CV selected the penalty.
    counts_act_as_weights: bool = False
    # With random effects: targets (m, p) -> the degrees of freedom (m,) of their model variances.
    satterthwaite_df: Callable[[np.ndarray], np.ndarray] | None = None
    related_factors: tuple[str, ...] = ()  # the grouping factors that have a known covariance

    floats_per_subset: int = 0  # of one `refit_subset`, if that needs more
    series: np.ndarray | None = None  # with AR(1) errors, each row's series (n,)
    is_rejected: np.ndarray | None = None  # whether a robust fit gives each row no weight, (n,)
    error_weights: np.ndarray | None = None  # (n,): the weights, with those of a fitted σ(x)

    @property
    def dependent_units(self) -> dict[str, np.ndarray]:
        """The codes (n,) of each kind of unit whose rows are dependent, by description."""
        units = {f"groups of {name!r}": codes for name, codes in self.groups.items()}
        return units | ({} if self.series is None else {"AR(1) series": self.series})

    @property
    def has_unshrunk(self) -> bool:
        return bool(np.isfinite(self.estimate.get("unshrunk", np.nan)).all())


@dataclass(frozen=True)
class LinearMap:
    """The linear predictor at new rows: matrix @ parameters + effects @ their values + offset."""

    matrix: np.ndarray
    effects: sparray | None
    offset: np.ndarray | float  # NaN at rows with missing values
    inverse_link: Callable[[np.ndarray], np.ndarray]
    index: pd.Index
