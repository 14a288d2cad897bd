"""A ridge regression's validated options and data, as the arrays that `compiled_functions` take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from jaxsmooth.core.estimation.ridge.api import ESTIMATORS, K_RULES
from jaxsmooth.core.estimation.ridge.rules import RULES
from jaxsmooth.core.estimation.ridge.stages import TWO_STAGE_ESTIMATORS
from jaxsmooth.core.families.huber import check_huber_threshold
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.data_checks import warn_if_scale_is_zero
from jaxsmooth.fitting.protocols import LinearMap
from jaxsmooth.fitting.ridge import compiled_functions
from jaxsmooth.fitting.ridge.compiled_functions import RidgeInputs, RidgeMethod
from jaxsmooth.fitting.ridge.spectrum import Spectrum
from jaxsmooth.runtime.padding import get_padded_size, pad_rows


def check_ridge_options(k: Any, estimator: str, t: Any) -> None:
    check_choice("estimator", estimator, ESTIMATORS)
    if isinstance(k, str):
        check_choice("k", k, K_RULES)
    elif not (isinstance(k, Real) and 0 <= float(k) < np.inf):
        rules = ", ".join(map(repr, K_RULES))
        raise ValueError(f"k must be a finite number, at least 0, or one of {rules}; got {k!r}")
    check_huber_threshold(t)


@dataclass(frozen=True, eq=False)
class RidgeProblem:
    """The data and options of a ridge fit.

    The *working design* has predictors that are centered and of magnitude about 1. Its intercept
    and slopes are the *parameters*, which `to_coefficients` converts to the data's units.
    """

    encoder: Encoder
    frame: ModelFrame
    k: float | str
    estimator: str
    t: float

    def __post_init__(self) -> None:
        formula = self.encoder.formula
        if formula.smooths or formula.randoms:
            raise ValueError("ridge takes linear terms and factors; use js.fit for s(), te() and |")
        if not self.encoder.has_intercept:
            raise ValueError("ridge always has an intercept; remove `0 +` or `- 1` from formula")
        if len(self.coef_names) < 2:
            raise ValueError("ridge needs at least one predictor")
        if self.rejects_rows and self.frame.n <= len(self.coef_names):
            raise ValueError(
                f'estimator="mm" needs more rows than coefficients; got {self.frame.n:,} and '
                f'{len(self.coef_names):,}. Use estimator="huber" with a positive k, or k="gcv"'
            )

    @property
    def coef_names(self) -> list[str]:
        return self.encoder.fixed_names

    @property
    def is_robust(self) -> bool:
        return self.estimator != "least-squares"

    @property
    def rejects_rows(self) -> bool:
        """Whether the robust weights can be 0. They then also define the correlation form."""
        return self.estimator == "mm"

    @property
    def rule(self) -> str:
        return self.k if isinstance(self.k, str) else "fixed"

    @cached_property
    def weights(self) -> np.ndarray:
        return np.ones(self.frame.n) if self.frame.weights is None else self.frame.weights

    @cached_property
    def offset(self) -> np.ndarray:
        return np.zeros(self.frame.n) if self.frame.offset is None else self.frame.offset

    @cached_property
    def column_center(self) -> np.ndarray:
        if self.rejects_rows:
            return np.append(0, np.median(self.frame.fixed[:, 1:], axis=0))
        return np.append(0, self.weights @ self.frame.fixed[:, 1:] / self.weights.sum())

    @cached_property
    def column_scale(self) -> np.ndarray:
        """Powers of two, so that division by them is exact."""
        return np.ldexp(1.0, np.frexp(np.ptp(self.frame.fixed, axis=0))[1])

    @cached_property
    def working_design(self) -> np.ndarray:
        return self.to_working_design(self.frame.fixed)

    @property
    def intercept_row(self) -> np.ndarray:
        """The row of the working design at which every predictor is 0."""
        return self.to_working_design(np.eye(1, len(self.coef_names)))[0]

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.working_design[:, 1:], self.weights)

    @cached_property
    def inputs(self) -> RidgeInputs:
        size = compiled_functions.get_padded_row_count(self.frame.n, len(self.coef_names) - 1)
        rule, k = (self.k, 0.0) if isinstance(self.k, str) else (None, self.k)
        return RidgeInputs(
            pad_rows(self.working_design[:, 1:], size),
            pad_rows(self.weights, size, 1),
            pad_rows(self.offset, size),
            np.float64(k),
            np.float64(self.t),
            RidgeMethod(rule, self.estimator),
        )

    def to_working_design(self, design: np.ndarray) -> np.ndarray:
        """Rows of the formula's `design` (m, p + 1), as multipliers of the parameters."""
        return (design - design[:, :1] * self.column_center) / self.column_scale

    def to_coefficients(self, parameters: np.ndarray) -> np.ndarray:
        """`parameters` (..., p + 1) in the data's units."""
        scaled = parameters / self.column_scale
        scaled[..., 0] -= scaled @ self.column_center
        return scaled

    def build_linear_map(self, new: Any, deriv: int = 0, **options: Any) -> LinearMap:
        """The map from the parameters to the predictions at `new`."""
        if deriv or options:
            name = "deriv" if deriv else next(iter(options))
            raise ValueError(f"{name} does not apply to ridge, whose slopes are its coefficients")
        frame = self.encoder.encode(new)
        offset: Any = 0.0 if frame.offset is None else frame.offset
        if frame.missing is not None:
            offset = np.where(frame.missing, np.nan, offset)
        return LinearMap(self.to_working_design(frame.fixed), None, offset, np.asarray, frame.index)

    def call_compiled(self, function: Callable, *arguments: Any, **overrides: Any) -> Any:
        """Call one of `compiled_functions` on these data, with `overrides` of `inputs`."""
        size = get_padded_size(self.frame.n)
        y, counts = pad_rows(self.frame.y, size), pad_rows(np.ones(self.frame.n), size)
        return function(self.inputs._replace(**overrides), y, counts, *arguments)

    def fit(self, k: float | None = None, estimator: str | None = None) -> dict[str, np.ndarray]:
        """The fit's record, or that of the same data at a fixed `k`. A failed fit raises."""
        method = RidgeMethod(None, estimator or self.estimator)
        overrides = {} if k is None else {"k": np.float64(k), "method": method}
        record = self.call_compiled(compiled_functions.fit, self.intercept_row, **overrides)
        if record["status"] == Status.RANK_DEFICIENT:
            raise ValueError(self._format_rank_error(self.k if k is None else k))
        if record["status"] >= Status.NOT_CONVERGED:
            raise RuntimeError(
                f"The ridge fit ended with status {Status(int(record['status'])).label!r}. Try a "
                "larger k or t, and check that no column's square overflows"
            )
        if self.is_robust and k is None:
            warn_if_scale_is_zero(record["sigma"], self.frame.y)
        for name in ("robust_weights", "pseudo_response"):
            record[name] = record[name][: self.frame.n]
        return record

    def describe_rank_deficiency(self) -> str:
        """Why k = 0 has no solution."""
        spectrum, names = self.spectrum, np.array(self.coef_names[1:])
        if self._is_saturated:
            row_count = self.frame.n
            return f"{len(names):,} predictors and an intercept fit the {row_count:,} rows exactly"
        if self.rejects_rows and spectrum.is_full_rank:
            return "the rows that the MM-estimate retains have constant or collinear columns"
        if (spectrum.norm == 0).any():
            return f"these columns are constant: {_format_names(names[spectrum.norm == 0])}"
        is_in_last_eigenvector = np.abs(spectrum.decomposition.right[:, -1]) > 0.01
        is_aliased = is_in_last_eigenvector if spectrum.is_full_rank else spectrum.is_aliased
        return f"these columns are collinear: {_format_names(names[is_aliased])}"

    @property
    def _is_saturated(self) -> bool:
        return self.frame.n <= self.spectrum.rank + 1

    def _format_rank_error(self, k: float | str) -> str:
        cause = self.describe_rank_deficiency()
        if self._is_saturated and self.estimator in TWO_STAGE_ESTIMATORS:
            return (
                f'estimator="{self.estimator}" shrinks the M-estimate, but {cause}. Use '
                'estimator="huber" with a positive k, or with k="gcv"'
            )
        failure = "needs the fit at k = 0" if k in RULES else "gives no unique solution"
        remedy = "a positive k" if k in RULES or k == 0 else "a larger k"
        return f'k={k!r} {failure}: {cause}. Drop columns, or give {remedy} or k="gcv"'


def _format_names(names: np.ndarray) -> str:
    suffix = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10].tolist())) + suffix
