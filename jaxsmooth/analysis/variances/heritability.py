"""The fraction of a response's variance that is due to one grouping factor."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

from jaxsmooth.analysis.variances.profile import ConfidenceRegion
from jaxsmooth.analysis.variances.variance_likelihood import VarianceLikelihood
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.compiled_functions import apply_elementwise
from jaxsmooth.fitting.estimate import Estimate

BOUNDARY_TOLERANCE = 1e-4  # a limit this near 0 or 1 is reported as that bound
# Beyond it, Laplace's method is too inaccurate to bound the variance, so the upper limit is 1.
MAX_LINK_FRACTION = 0.98


def compute_heritability(estimate: Estimate, group: str | None, level: float | None) -> pd.Series:
    """See `Fit.heritability`."""
    builder, terms = estimate.builder, estimate.builder.random.terms
    if not terms:
        raise ValueError("Heritability needs a random term in the formula, such as (1 | id)")
    groups = dict.fromkeys(term.group for term in terms)
    if group is None and len(candidates := builder.encoder.covariances or groups) == 1:
        (group,) = candidates
    check_choice("term", group, groups)
    moments = []
    for term, (codes, values) in zip(terms, builder.table.randoms, strict=True):
        variances = 1 if term.covariance is None else np.diag(term.covariance.matrix)[codes]
        moments.append(values.T * variances @ values / len(codes))
    is_selected = [term.group == group for term in terms]
    residual_variance = _compute_residual_variance(estimate)

    def compute_fraction(entries: np.ndarray) -> float:
        factors = (term.structure.build_factor(entries) for term in terms)
        variances = np.array([np.vdot(m @ f, f) for m, f in zip(moments, factors, strict=True)])
        return variances @ is_selected / (variances.sum() + residual_variance)

    result = {"estimate": compute_fraction(estimate.factor_entries)}
    if level is None:
        return pd.Series(result, name=group)
    check_level(level)
    method = "ml" if estimate.settings.method == "ml" else "reml"
    likelihood = VarianceLikelihood(estimate.refit_by_likelihood(method))
    region = ConfidenceRegion(likelihood, level)

    max_fraction = 1.0 if estimate.family.has_scale else MAX_LINK_FRACTION

    def compute_objective(sign: int, x: np.ndarray) -> float:
        return sign * min(compute_fraction(likelihood.compute_factor_entries(x)), max_fraction)

    lower, upper = (
        np.nan if x is None else compute_objective(1, x)
        for x in (region.find_minimizer(partial(compute_objective, sign)) for sign in (1, -1))
    )
    result["lower"] = 0.0 if lower < BOUNDARY_TOLERANCE else lower
    result["upper"] = 1.0 if upper > max_fraction - BOUNDARY_TOLERANCE else upper
    if np.isnan([*result.values()]).any():
        message = "The profile likelihood optimization did not converge for the limit that is NaN."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return pd.Series(result, name=group)


def _compute_residual_variance(estimate: Estimate) -> float:
    """On the link scale, in units of the fit's scale, for a row of average weight."""
    family, frame = estimate.family, estimate.builder.table
    if not family.weights_are_trials or family.has_scale:
        return 1 / np.mean(estimate.linearized.weights[: frame.n])
    # A trial thresholds a liability, whose error has the inverse link as its distribution function.
    logits = np.linspace(-30, 30, 241)
    probabilities, density = 1 / (1 + np.exp(-logits)), 1 / np.cosh(logits / 2) ** 2
    errors = apply_elementwise(family.link_function.forward, probabilities)
    return float(np.cov(errors, aweights=density, ddof=0))
