"""scikit-learn estimators. As in scikit-learn, `sample_weight` counts each row that many times."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
except ImportError as error:
    raise ImportError('These estimators need: pip install "jaxsmooth[sklearn]"') from error
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsmooth import core
from jaxsmooth.data.dataframes import convert_frame
from jaxsmooth.data.default_terms import build_default_terms
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.label_checks import check_levels
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.response import Response
from jaxsmooth.fitting.ridge.compiled_functions import get_padded_row_count
from jaxsmooth.fitting.ridge.problem import check_ridge_options
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.models.fit import Fit
from jaxsmooth.runtime.padding import pad_rows
from jaxsmooth.runtime.settings import use_jax_settings

__all__ = ["AdditiveClassifier", "AdditiveRegressor", "RidgeRegressor"]


@dataclass(frozen=True, eq=False)
class _CountedModelBuilder(ModelBuilder):
    """A formula's columns on rows with the multiplicities `counts`."""

    counts: np.ndarray

    def build_response(self) -> Response:
        response = super().build_response()
        return response._replace(counts=pad_rows(self.counts, len(response.y)))


class _AdditiveEstimator(BaseEstimator):
    terms: str | None
    k: int
    _fit: Fit
    fit_: Fit | None

    def _fit_formula(
        self,
        frame: pd.DataFrame,
        y: np.ndarray,
        name: Any,
        counts: np.ndarray,
        settings: FitSettings,
    ) -> Self:
        if not isinstance(self.k, Integral) or self.k < 2:
            raise ValueError(f"k must be an integer, at least 2; got {self.k!r}")
        frame, y, counts = frame[counts > 0], y[counts > 0], counts[counts > 0]
        name = name if isinstance(name, str) and name.isidentifier() else "y"
        while name in frame:
            name += "_"
        terms = build_default_terms(frame, y, int(self.k)) if self.terms is None else self.terms
        encoder, model_frame = Encoder.from_data(
            f"`{name}` ~ {terms}", frame.assign(**{name: y}), response=settings.response_kind
        )
        check_levels(encoder)
        spec = DesignSpec.from_data(encoder, model_frame)
        if (counts == 1).all():
            self._fit = self.fit_ = Fit._from_builder(
                ModelBuilder(encoder, model_frame, spec), settings
            )
        else:
            _check_total_count(counts, int(spec.unpenalized.sum()))
            # A Fit's reports would count each row once, so this one only predicts.
            self._fit = Fit._from_builder(
                _CountedModelBuilder(encoder, model_frame, spec, counts), settings
            )
            self.fit_ = None
        self.terms_, self.lam_, self.edf_ = terms, self._fit.lam, self._fit.edf
        self.status_ = self._fit.status
        return self

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """X with the names that terms use. A DataFrame may also contain labels and times."""
        X = convert_frame(X)
        if isinstance(X, pd.DataFrame) and any(dtype.kind not in "fiuc" for dtype in X.dtypes):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if (missing := X.isna().any()).any():
                raise ValueError(f"X has NaN in {list(X.columns[missing])}; impute or drop them")
        else:
            min_samples = 2 if reset else 1
            X = pd.DataFrame(validate_data(self, X, reset=reset, ensure_min_samples=min_samples))
        unnamed = [f"x{i}" for i in range(self.n_features_in_)]
        return X.set_axis(list(getattr(self, "feature_names_in_", unnamed)), axis=1)

    def _predict(self, X: Any, scale: str) -> np.ndarray:
        check_is_fitted(self)
        return self._fit.predict(self._validate_features(X, reset=False), scale=scale)


class AdditiveRegressor(RegressorMixin, _AdditiveEstimator):
    """An additive or mixed model, fitted as by `js.fit`.

    Args:
        terms: A formula's right-hand side, such as "s(age) + (1 | site)". An array's columns are
            x0, x1 and so on. By default numeric columns get splines, and the others are factors.
        k: The maximum size of the default splines; 2 is a straight line.
        method, family, link, lam, t: As in `js.fit`.

    Attributes:
        terms_: The right-hand side that was fitted.
        lam_, edf_, status_: As in `Fit`.
        fit_: The `Fit`, for summaries and plots; None if `sample_weight` repeated any row.
    """

    def __init__(
        self,
        terms: str | None = None,
        *,
        k: int = 10,
        method: str | None = None,
        family: str | core.Family = "gaussian",
        link: str | core.Link | None = None,
        lam: ArrayLike | None = None,
        t: float = 1.5,
    ) -> None:
        self.terms, self.k, self.method, self.lam = terms, k, method, lam
        self.family, self.link, self.t = family, link, t

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: The features, (n, p).
            y: The response, (n,).
            sample_weight: The multiplicity of each row, (n,).

        Returns:
            This estimator.
        """
        settings = FitSettings.from_arguments(self.method, self.family, self.link, self.lam, self.t)
        frame = self._validate_features(X, reset=True)
        target, counts = (
            _validate_target(y, frame, np.float64),
            _validate_counts(sample_weight, len(frame)),
        )
        return self._fit_formula(frame, target, getattr(y, "name", None), counts, settings)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the mean response.

        Args:
            X: The features, (m, p).

        Returns:
            The predictions, (m,).
        """
        return self._predict(X, "response")


class AdditiveClassifier(ClassifierMixin, _AdditiveEstimator):
    """An additive logistic model of two classes, with the attributes of `AdditiveRegressor`.

    Args:
        terms, k, method, lam: As in `AdditiveRegressor`.
    """

    def __init__(
        self,
        terms: str | None = None,
        *,
        k: int = 10,
        method: str | None = None,
        lam: ArrayLike | None = None,
    ) -> None:
        self.terms, self.k, self.method, self.lam = terms, k, method, lam

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: The features, (n, p).
            y: The labels of two classes, (n,).
            sample_weight: The multiplicity of each row, (n,).

        Returns:
            This estimator.
        """
        settings = FitSettings.from_arguments(self.method, "binomial", None, self.lam, 1.5)
        frame = self._validate_features(X, reset=True)
        target, counts = (
            _validate_target(y, frame, None),
            _validate_counts(sample_weight, len(frame)),
        )
        check_classification_targets(target)
        self.classes_, codes = np.unique(target, return_inverse=True)
        if len(self.classes_) > 2:
            raise ValueError(
                f"Only binary classification is supported, and y has {len(self.classes_)} classes. "
                "Wrap this estimator in sklearn.multiclass.OneVsRestClassifier"
            )
        if np.ptp(codes[counts > 0]) == 0:
            raise ValueError(
                "y has only one class among the rows with a positive sample_weight; it needs two"
            )
        return self._fit_formula(frame, 1.0 * codes, getattr(y, "name", None), counts, settings)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the linear predictor.

        Args:
            X: The features, (m, p).

        Returns:
            The log odds of `classes_[1]`, (m,).
        """
        return self._predict(X, "link")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the class probabilities.

        Args:
            X: The features, (m, p).

        Returns:
            A column for each of `classes_`, (m, 2).
        """
        from scipy.special import expit

        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the more probable class.

        Args:
            X: The features, (m, p).

        Returns:
            The labels, (m,).
        """
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class RidgeRegressor(RegressorMixin, BaseEstimator):
    """Ridge regression and its robust forms, fitted as by `js.ridge`.

    Args:
        k: A number or a rule. The default, "reml", also supports collinear columns and p > n.
        estimator, t: As in `js.ridge`.

    Attributes:
        coef_: The slopes, (p,).
        intercept_: The intercept.
        k_, sigma_, edf_, status_: As in `RidgeFit`.
        robust_weights_: The Huber or bisquare weights, (n,).
    """

    def __init__(
        self, k: float | str = "reml", *, estimator: str = "least-squares", t: float = 1.5
    ) -> None:
        self.k, self.estimator, self.t = k, estimator, t

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: The features, (n, p).
            y: The response, (n,).
            sample_weight: The multiplicity of each row, (n,).

        Returns:
            This estimator.
        """
        check_ridge_options(self.k, self.estimator, self.t)
        X = validate_data(self, convert_frame(X), dtype=np.float64, ensure_min_samples=2)
        y, counts = _validate_target(y, X, np.float64), _validate_counts(sample_weight, len(X))
        _check_total_count(counts, 1)
        size = get_padded_row_count(*X.shape)
        rows = pad_rows(X, size, X[0]), pad_rows(y, size, y[0])
        with use_jax_settings():
            solution = core.ridge(
                *rows, self.k, self.estimator, self.t, counts=pad_rows(counts, size)
            )
            solution = jax.tree.map(np.array, solution)
        status = core.Status(int(solution.status))
        if status >= core.Status.NOT_CONVERGED:
            raise ValueError(
                f"The ridge fit with k={self.k!r} ended with status {status.label!r}. Collinear "
                'columns, or as many as rows, need a positive k, "reml", "gcv" or "loocv", and '
                'cannot take "silvapulle" or "mm"'
            )
        self.coef_, self.intercept_ = solution.coef, float(solution.intercept)
        self.k_, self.sigma_, self.edf_ = (
            float(solution.k),
            float(solution.sigma),
            float(solution.edf),
        )
        self.status_, self.robust_weights_ = status.label, solution.robust_weights[: len(X)]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the mean response.

        Args:
            X: The features, (m, p).

        Returns:
            The predictions, (m,).
        """
        check_is_fitted(self)
        X = validate_data(self, convert_frame(X), dtype=np.float64, reset=False)
        return X @ self.coef_ + self.intercept_


def _validate_target(y: Any, X: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None")
    y = column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
    check_consistent_length(X, y)
    return y


def _validate_counts(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    options = {"ensure_2d": False, "dtype": np.float64, "ensure_non_negative": True}
    counts = check_array(sample_weight, input_name="sample_weight", **options)
    if counts.shape != (n,):
        raise ValueError(f"sample_weight must have shape ({n},); got {counts.shape}")
    if not counts.any():
        raise ValueError("No rows remain: every sample_weight is zero")
    return counts


def _check_total_count(counts: np.ndarray, unpenalized_count: int) -> None:
    if counts.sum() <= unpenalized_count + 1e-9:
        raise ValueError(
            f"sample_weight counts rows, and its total of {counts.sum():.3g} is too few for "
            f"{unpenalized_count} unpenalized coefficient(s). Scale it to have a mean of 1"
        )
