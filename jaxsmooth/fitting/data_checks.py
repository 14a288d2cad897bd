"""Checks that a data set can determine a model, before and after the fit."""

import warnings
from typing import Any

import numpy as np

from jaxsmooth.core.estimation.correlated import check_correlated_options
from jaxsmooth.fitting.identifiability import check_identifiability
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings

PROPORTION_ROUNDING = 0.0051  # the largest error of a proportion rounded to two decimals


def check_data(builder: ModelBuilder, settings: FitSettings) -> None:
    frame, family, name = builder.table, settings.family, builder.encoder.response_name
    if not (is_possible := family.check_response(frame.y)).all():
        raise ValueError(
            f"For the {family.name} family the response {name!r} must be {family.response_range}, "
            f"but it is {frame.y[~is_possible][0]} in {frame.columns.describe_row(~is_possible)}"
        )
    if builder.series is not None:
        check_correlated_options(family, settings.method)
    if family.weights_are_trials and not family.has_scale:
        _check_trials(builder)
    nullity = builder.spec.fixed_effect_functionals.shape[1]
    if family.has_scale and frame.n <= nullity:
        raise ValueError(
            f"{frame.n} rows are too few: the model has {nullity} unpenalized coefficients"
        )
    for term in builder.random.terms:
        count = len(term.levels)
        is_residual = count >= frame.n and "Intercept" in term.names and term.covariance is None
        if count < 2 or (family.has_scale and is_residual):
            raise ValueError(
                f"({term.label}): {term.group!r} has {count} level{'s' * (count > 1)} in "
                f"{frame.n} rows, so its variance is not identifiable. It needs at least two "
                "levels, and more rows than levels."
            )
    # A single trial thresholds a latent response, whose residual variance the coefficients absorb.
    is_bernoulli = (
        family.weights_are_trials
        and (frame.weights is None or bool((frame.weights == 1).all()))
        and builder.build_response().counts is None
    )
    check_identifiability(builder, family.has_scale or is_bernoulli, settings.lam is not None)


def warn_if_scale_is_zero(scale: Any, y: np.ndarray) -> None:
    """Tied responses can give a Huber fit a scale of 0 although they are noisy."""
    if scale == 0 and 1 < len(np.unique(y)) <= len(y) / 2 + 1:
        warnings.warn(
            "The robust scale is 0, because at least half of the rows lie exactly on the fit. The "
            "other rows get no weight, and standard errors and tests are invalid. For a response "
            "with few distinct values, use least squares.",
            RuntimeWarning,
            stacklevel=5,
        )


def _check_trials(builder: ModelBuilder) -> None:
    """Refuse proportions without numbers of trials, and warn where the trials contradict them."""
    frame, name = builder.table, builder.encoder.response_name
    is_fraction, trials = (frame.y > 0) & (frame.y < 1), frame.weights
    if not is_fraction.any() or builder.build_response().counts is not None:
        return
    if trials is None:
        raise ValueError(
            f"The binomial response {name!r} is {frame.y[is_fraction][0]:g} in "
            f"{frame.columns.describe_row(is_fraction)}, and a proportion needs its number of "
            "trials. Pass the trials as weights (sample_weight in scikit-learn), or write the "
            "response as cbind(successes, failures)."
        )
    # Fractional weights, as in a Bayesian bootstrap sample, imply no integer numbers of successes.
    successes = trials * frame.y
    is_inconsistent = np.abs(successes - successes.round()) > PROPORTION_ROUNDING * trials
    if is_inconsistent.any() and (trials == trials.round()).all():
        warnings.warn(
            f"The binomial response {name!r} times weights is {successes[is_inconsistent][0]:g} in "
            f"{frame.columns.describe_row(is_inconsistent)}, which is not an integer number of "
            "successes. The standard errors assume that weights are the numbers of trials.",
            stacklevel=6,
        )
