"""Plots of results. Each takes `ax=`, and returns its Axes, or an array of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError('Plots need matplotlib: pip install "jaxsmooth[plot]"') from error

from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.plot import collections
from jaxsmooth.plot.curves import curve, is_one_curve
from jaxsmooth.plot.diagnostics import (
    autocorrelation,
    concurvity,
    covariates,
    criterion,
    outliers,
    residuals,
)
from jaxsmooth.plot.dispersion import sigma
from jaxsmooth.plot.effects import difference, means
from jaxsmooth.plot.estimates import blups, coefficients, distributions, trace
from jaxsmooth.plot.partial_effects import terms
from jaxsmooth.plot.protocols import BootstrapResult, FormulaResult, ManyFitsResult, ShrinkageResult
from jaxsmooth.plot.studies import study

__all__ = [
    "autocorrelation",
    "blups",
    "bootstrap",
    "coefficients",
    "concurvity",
    "covariates",
    "criterion",
    "curve",
    "difference",
    "distributions",
    "fit",
    "many_fits",
    "means",
    "outliers",
    "residuals",
    "ridge",
    "sigma",
    "study",
    "terms",
    "trace",
]

_RESIDUAL_KINDS = (residuals, covariates, autocorrelation, outliers)


def fit(model: FormulaResult, kind: str | None = None, **options: Any) -> Any:
    """Plot a result of `js.fit` with the function of this module that `kind` names.

    Args:
        model: The fit.
        kind: "curve", "terms", "coefficients", "blups", "means", "difference", "criterion",
            "residuals", "covariates", "autocorrelation", "concurvity", "sigma" or "outliers". The
            default is "curve" for one numeric predictor and at most one factor, and "terms" for
            other predictors. Without any it is "blups", or else "coefficients".
        **options: Arguments of that function, such as `ax`.

    Returns:
        The Axes, or an array with one for each panel.
    """
    kinds = (
        curve,
        terms,
        coefficients,
        blups,
        means,
        difference,
        criterion,
        concurvity,
        sigma,
        *_RESIDUAL_KINDS,
    )
    return _select_function(kind or _get_default_kind(model, options), kinds)(model, **options)


def ridge(model: ShrinkageResult, kind: str = "trace", **options: Any) -> Any:
    """Plot a ridge fit with the function of this module that `kind` names.

    Args:
        model: A result of `js.ridge`.
        kind: "trace", "outliers", "residuals", "covariates", "autocorrelation", "coefficients" or
            "curve".
        **options: Arguments of that function, such as `ax`.

    Returns:
        The Axes, or an array with one for each panel.
    """
    return _select_function(kind, (trace, coefficients, curve, *_RESIDUAL_KINDS))(model, **options)


def bootstrap(boot: BootstrapResult, kind: str | None = None, **options: Any) -> Any:
    """Plot a bootstrap with the function of this module that `kind` names.

    Args:
        boot: A result of `fit.bootstrap()`.
        kind: "curve", "distributions", "coefficients", "means" or "difference". The default is
            "curve" if that is the fit's default, and otherwise "distributions".
        **options: Arguments of that function, such as `ax`.

    Returns:
        The Axes, or an array with one for each panel.
    """
    is_curve = "x" in options or ("names" not in options and is_one_curve(boot._fitted_model))
    default = "curve" if is_curve else "distributions"
    kinds = (curve, distributions, coefficients, means, difference)
    return _select_function(kind or default, kinds)(boot, **options)


def many_fits(fits: ManyFitsResult, kind: str | None = None, **options: Any) -> Any:
    """Plot a result of `js.fit_many` with the function of `plot.collections` that `kind` names.

    Args:
        fits: The fits.
        kind: "curves", "coefficients" or "p_values". The default is "curves" for one numeric
            predictor, and otherwise "coefficients".
        **options: Arguments of that function, such as `ax`.

    Returns:
        The Axes, or an array with one for each panel.
    """
    has_one_predictor = len(collections.list_numeric_predictors(fits)) == 1
    is_curve = "x" in options or ("names" not in options and has_one_predictor)
    kinds = (collections.curves, collections.coefficients, collections.p_values)
    return _select_function(kind or ("curves" if is_curve else "coefficients"), kinds)(
        fits, **options
    )


def _get_default_kind(model: FormulaResult, options: dict[str, Any]) -> str:
    formula = model._fitted_model.encoder.formula
    if "x" in options or ("term" not in options and is_one_curve(model._fitted_model)):
        return "curve"
    if formula.smooths or any(formula.fixed):
        return "terms"
    return "blups" if formula.randoms else "coefficients"


def _select_function(kind: str, functions: tuple[Callable[..., Any], ...]) -> Callable[..., Any]:
    by_name = {function.__name__: function for function in functions}
    check_choice("kind", kind, by_name)
    return by_name[kind]
