"""`compare` and `anova`: several fits to the same data, side by side."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd

from jaxsmooth.analysis.criterion import is_marginal
from jaxsmooth.analysis.nested.likelihoods import refit_by_common_likelihood
from jaxsmooth.core.estimation.criteria import compute_gcv_score
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.models.fit import Fit
from jaxsmooth.models.ridge import RidgeFit
from jaxsmooth.resampling.likelihood_ratio import build_likelihood_ratio_table

_TRAILING_COLUMNS = ["edf", "sigma", "loglik", "loglik_method", "quadrature_points", "aic"]
_TRAILING_COLUMNS += ["deviance", "mse", "gcv", "loo_mse", "coef_mse", "status"]


def compare(*fits: Fit | RidgeFit, **named_fits: Fit | RidgeFit) -> pd.DataFrame:
    """Tabulate several fits to the same response and rows.

    Restricted log-likelihoods are comparable only between fits with the same columns, so otherwise
    `loglik` comes from ML refits. A mixed model's `loglik` and `aic` always do, as in lme4's
    `anova`. `loglik_method` names each row's likelihood. Fits that left `quadrature_points` to the
    default are refitted with a common one.

    Args:
        *fits: Results of `js.fit` or `js.ridge`, labeled by the settings in which they differ.
        **named_fits: More results, labeled by their keywords.

    Returns:
        A row for each fit. `mse` is a training error, which favors the smallest penalty; `gcv` and
        `loo_mse` estimate the error on new rows. A spline has λ and `sigma_u`, its coefficients'
        standard deviation in the mixed model. A ridge fit has k, its coefficients, their standard
        errors and `coef_mse`.

    Example:
        >>> from jaxsmooth import datasets, fit
        >>> formula, data = "accel ~ s(times, k=20)", datasets.load("mcycle")
        >>> compare(fit(formula, data), fit(formula, data, "gcv"))["edf"].round(2).to_dict()
        {'reml': 12.78, 'gcv': 11.71}
    """
    all_fits = [*fits, *named_fits.values()]
    if not all_fits:
        raise ValueError("compare needs at least one fit")
    for fit in all_fits:
        if not isinstance(fit, Fit | RidgeFit):
            raise TypeError(f"compare takes results of fit and ridge; got {type(fit).__name__}")
    labels = [*_build_labels(fits), *named_fits]
    _check_comparable(all_fits, labels)
    estimates = [fit._estimate for fit in all_fits if isinstance(fit, Fit)]
    ml_refits = refit_by_common_likelihood(estimates) if _requires_ml(estimates) else estimates
    refits = dict(zip(estimates, ml_refits, strict=True))
    rows = [
        _build_formula_row(fit, refits[fit._estimate])
        if isinstance(fit, Fit)
        else _build_ridge_row(fit)
        for fit in all_fits
    ]
    table = pd.DataFrame(rows, pd.Index(labels, name="fit"))
    trailing = [name for name in _TRAILING_COLUMNS if name in table]
    return table[[*table.columns.drop(trailing), *trailing]]


def anova(
    *fits: Fit, simulations: int | None = None, seed: int = 0, **options: Any
) -> pd.DataFrame:
    """Test nested models by the likelihood ratio, 2(ℓ₁ − ℓ₀).

    The likelihood is the restricted one if the models have the same fixed effects and none was
    fitted by ML. Otherwise they are refitted by ML. The null distribution is χ², or a mixture of
    χ² if the larger model adds a variance, or F for linear models. It is exact only for those.

    Args:
        *fits: Two or more results of `js.fit` on the same rows, in any order.
        simulations: If it is set, the null distribution is a parametric bootstrap: both models
            are refitted to this many responses from the smaller one. Use it with few groups.
        seed: The seed of the simulations.
        **options: Options of `batch.run`.

    Returns:
        A row for each fit, from the smallest, with "parameter_count", "loglik" and "method", and
        the "df", "statistic" and "p_value" of its test against the row before.

    Example:
        >>> from jaxsmooth import datasets, fit
        >>> data = datasets.load("stackloss")
        >>> small = fit("stack.loss ~ Air.Flow + Water.Temp", data)
        >>> anova(small, fit("stack.loss ~ .", data))["p_value"].round(3).tolist()
        [nan, 0.344]
    """
    for fit in fits:
        if not isinstance(fit, Fit):
            raise TypeError(f"anova takes results of js.fit; got {type(fit).__name__}")
    if len(fits) < 2:
        raise ValueError("anova needs at least two fits. For the terms of one, use fit.anova()")
    estimates = [fit._estimate for fit in fits]
    return build_likelihood_ratio_table(estimates, simulations, seed, **options)


def _build_labels(fits: tuple[Fit | RidgeFit, ...]) -> list[str]:
    descriptions = [
        (fit.formula, fit.family, fit.method)
        if isinstance(fit, Fit)
        else (fit.formula, fit.estimator, f"k={fit.k:g}" if fit.rule == "fixed" else fit.rule)
        for fit in fits
    ]
    differing = [j for j in range(3) if len({entry[j] for entry in descriptions}) > 1] or [2]
    labels = [", ".join(entry[j] for j in differing) for entry in descriptions]
    return [
        label if labels.count(label) == 1 else f"{label} ({i + 1})"
        for i, label in enumerate(labels)
    ]


def _check_comparable(fits: list[Fit | RidgeFit], labels: list[str]) -> None:
    frames = [fit._fitted_model.frame for fit in fits]
    for frame, label in zip(frames, labels, strict=True):
        if frame.n != frames[0].n:
            raise ValueError(
                f"{labels[0]!r} uses {frames[0].n} rows and {label!r} uses {frame.n}, so their "
                "errors are not comparable. Drop the rows that either lacks, and fit both again."
            )
        if not np.array_equal(np.sort(frame.y), np.sort(frames[0].y)):
            raise ValueError(
                f"{labels[0]!r} and {label!r} have different responses, "
                "so their errors are not comparable"
            )
    weights = [1 if frame.weights is None else np.sort(frame.weights) for frame in frames]
    if any(np.any(entry != weights[0]) for entry in weights):
        warnings.warn("The fits have different weights, and so do their errors", stacklevel=3)
    estimates = [fit._estimate for fit in fits if isinstance(fit, Fit)]
    if any(map(is_marginal, estimates)) and any(
        estimate.builder.spec.components for estimate in estimates
    ):
        warnings.warn(
            "These AICs do not compare: that of a model with random effects and no smooth "
            "integrates the effects out, and that of a model with a smooth does not. "
            "Compare loo_mse.",
            stacklevel=3,
        )


def _requires_ml(estimates: list[Estimate]) -> bool:
    """Whether any model is a mixed one without smooths, or the models' columns differ."""
    specs = [estimate.builder.spec for estimate in estimates]
    return any(map(is_marginal, estimates)) or not all(
        spec.coef_names == specs[0].coef_names
        and spec.to_coef.shape == specs[0].to_coef.shape
        and np.allclose(spec.log_volume, specs[0].log_volume)
        for spec in specs
    )


def _get_likelihood_columns(fit: Fit, refit: Fit) -> dict[str, Any]:
    if refit._estimate is not fit._estimate and refit.status == "not-converged":
        message = f"The ML refit of {fit.formula!r} did not converge, so its loglik is too low"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    # A smooth's AIC is conditional on the fitted values, and needs no refit.
    aic = fit.aic if fit._estimate.builder.spec.components else refit.aic
    method = "ml" if refit.method == "ml" else "reml"
    count = refit._estimate.settings.estimator.options.quadrature_points
    points = {"quadrature_points": count} if count else {}
    return {"loglik": refit.loglik, "loglik_method": method, "aic": aic} | points


def _get_common_columns(fit: Fit | RidgeFit) -> dict[str, Any]:
    n = fit._fitted_model.frame.n
    gcv = compute_gcv_score(n * fit.mse, fit.edf, n) if fit.edf < n else np.inf  # type: ignore[arg-type]
    gcv = np.nan if np.isnan(fit.loo_mse) else gcv  # both need independent errors
    names = ("edf", "sigma", "mse", "loo_mse", "status")
    return {"gcv": gcv} | {name: getattr(fit, name) for name in names}


def _build_formula_row(fit: Fit, refit: Estimate) -> dict[str, Any]:
    estimate, row = fit._estimate, {"method": fit.method}
    deviations = np.sqrt(estimate.solution.scale) * estimate.factor_entries
    for name, values in [("lam", fit.lam), ("sigma_u", deviations)]:
        for term, value in zip(fit.lam.index, values, strict=False):
            row[name if len(fit.lam) == 1 else f"{name}[{term}]"] = value
    deviance = {} if estimate.family.has_additive_errors else {"deviance": fit.deviance}
    return row | _get_likelihood_columns(fit, Fit(refit)) | deviance | _get_common_columns(fit)


def _build_ridge_row(fit: RidgeFit) -> dict[str, Any]:
    row = {"estimator": fit.estimator, "k": fit.k, "coef_mse": fit.coef_mse}
    for name, values in [("coef", fit.coef), ("se", fit.se)]:
        row |= {f"{name}[{term}]": value for term, value in values.items()}
    return row | _get_common_columns(fit)
