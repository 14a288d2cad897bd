"""Comparable likelihoods of several models, and the null distribution of their ratio."""

from dataclasses import replace

import numpy as np

from jaxsmooth.analysis.column_spaces import compute_cross_products
from jaxsmooth.core.families.base import LossKind
from jaxsmooth.core.numerics.distributions import compute_f_tail
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.settings import get_model_traits

# The probability that a variance of 0 gets a positive estimate: with many groups (Stram and Lee,
# 1994), and for a spline's coefficients (Crainiceanu and Ruppert, 2004).
POSITIVE_EFFECT_PROBABILITY, POSITIVE_SMOOTH_PROBABILITY = 1 / 2, 1 / 3


def count_fixed_effects(estimate: Estimate) -> int:
    return int(estimate.builder.spec.unpenalized.sum())


def count_parameters(estimate: Estimate) -> int:
    """The unpenalized coefficients, and the parameters of the variances and the noise."""
    noise_count = (estimate.family.dispersion is not None) + (
        estimate.solution.residual is not None
    )
    noise_count += estimate.family.has_shape
    if (dispersion := estimate.builder.dispersion) is not None:
        noise_count += dispersion.spec.size - 1  # its intercept is the scale
    return count_fixed_effects(estimate) + len(estimate.solution.selected.params) + noise_count


def refit_by_common_likelihood(estimates: list[Estimate]) -> list[Estimate]:
    """Refit by ML. Those with the default `quadrature_points` get the most that all can use."""
    refits = [
        estimate.refit_by_likelihood("ml", keep_fixed_lam=True)
        if estimate.family.has_likelihood
        else estimate
        for estimate in estimates
    ]
    marginal = [refit for refit in refits if refit.settings.uses_marginal_likelihood]
    points = max((int(refit.solution.quadrature_points) for refit in marginal), default=1)
    if any(get_model_traits(refit.builder).group_effect_count != 1 for refit in marginal):
        points = 1
    return [
        _refit_with_points(refit, points)
        if refit in marginal and refit.settings.quadrature_points is None
        else refit
        for refit in refits
    ]


def refit_for_test(estimates: list[Estimate]) -> list[Estimate]:
    """Refit nested models by REML if they share their fixed effects and none used ML; else by ML.

    Mixed models that still differ in their quadrature points get the fewest among them.
    """
    shares_fixed_effects = len(set(map(count_fixed_effects, estimates))) == 1
    if shares_fixed_effects and all(estimate.settings.method != "ml" for estimate in estimates):
        return [estimate.refit_by_likelihood("reml") for estimate in estimates]
    refits = refit_by_common_likelihood(estimates)
    mixed = [refit for refit in refits if refit.builder.random.terms]
    points = min(map(_get_quadrature_points, mixed), default=0)
    return [_refit_with_points(refit, points) if refit in mixed else refit for refit in refits]


def compute_loglik_shift(estimate: Estimate) -> float:
    """The constant that makes a restricted log-likelihood independent of the columns' coding."""
    if estimate.settings.method == "ml":
        return 0.0
    spec = estimate.builder.spec
    products = compute_cross_products([spec.build_design(estimate.builder.table)])
    logdet = np.linalg.slogdet(products[np.ix_(spec.unpenalized, spec.unpenalized)])[1]
    return float(logdet + spec.log_volume) / 2


def compute_p_value(small: Estimate, large: Estimate, statistic: float) -> float:
    """The tail of the likelihood ratio: exact for linear models, and else asymptotic.

    Each variance that `large` adds is on its boundary under the null hypothesis. It contributes a
    degree of freedom only if its estimate is positive, which gives a mixture of χ² distributions.
    """
    df, n = count_parameters(large) - count_parameters(small), large.builder.table.n
    if statistic == 0:
        return 1.0
    has_known_weights = not large.has_variance_components and large.builder.dispersion is None
    if large.family.loss_kind is LossKind.QUADRATIC and has_known_weights:
        f_statistic = np.expm1(min(statistic / n, 500)) * large.residual_df / df
        return float(compute_f_tail(f_statistic, df, large.residual_df))
    added_counts = np.maximum(_count_variances(large) - _count_variances(small), 0)
    probabilities = np.repeat(
        [POSITIVE_EFFECT_PROBABILITY, POSITIVE_SMOOTH_PROBABILITY], added_counts
    )
    weights = np.ones(1)  # of df, df − 1, ... degrees of freedom
    for probability in probabilities[:df]:
        weights = np.convolve(weights, [probability, 1 - probability])
    mixture_df = df - np.arange(min(len(weights), df), dtype=float)
    return float(weights[:df] @ compute_f_tail(statistic / mixture_df, mixture_df, np.inf))


def _count_variances(estimate: Estimate) -> np.ndarray:
    """Those of the random terms, without their correlations, and those of the smooths."""
    builder = estimate.builder
    indices = (np.unique(term.structure.get_sign_indices()) for term in builder.random.terms)
    return np.array([sum(map(len, indices)), len(builder.spec.lam_names)])


def _get_quadrature_points(estimate: Estimate) -> int:
    return estimate.settings.estimator.options.quadrature_points or 0


def _refit_with_points(estimate: Estimate, points: int) -> Estimate:
    if _get_quadrature_points(estimate) == points:
        return estimate
    return Estimate.from_data(
        estimate.builder, replace(estimate.settings, quadrature_points=points)
    )
