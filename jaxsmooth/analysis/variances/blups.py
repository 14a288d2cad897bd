"""The predicted random effects of a fit, and their conditional standard errors."""

import numpy as np
import pandas as pd

from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.columns.random_effects import RandomEffectTerm
from jaxsmooth.fitting.compiled_functions import compute_conditional_inverse
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.protocols import FittedModel


def compute_blup(
    model: FittedModel, estimate: Estimate, name: str | None, se: bool
) -> pd.DataFrame | pd.Series:
    """The BLUPs of a grouping factor, random term or smooth, or their standard errors."""
    builder = estimate.builder
    random: dict[str, list[RandomEffectTerm]] = {}
    for term in builder.random.terms:
        random.setdefault(term.group, []).append(term)
    smooths = {component.label: component for component in builder.spec.components}
    if name is None and len(candidates := [*random] or [*smooths]) == 1:
        name = candidates[0]
    random |= {
        label: [term] for term in builder.random.terms for label in (term.label, f"({term.label})")
    }
    check_choice("term", name, [*random, *smooths])
    assert name is not None
    if name in random:
        return pd.concat([_tabulate_effects(estimate, term, se) for term in random[name]], axis=1)
    spec, component = builder.spec, smooths[name]
    indices = spec.margins[component.term][0].select_blup_indices(spec.get_coef_indices(component))
    return (model.se if se else model.coef).iloc[indices]


def _tabulate_effects(estimate: Estimate, term: RandomEffectTerm, se: bool) -> pd.DataFrame:
    values = _compute_errors(estimate, term) if se else _compute_effects(estimate, term)
    has_variance = estimate.factor_entries[term.structure.indices].any()
    levels = term.levels if term.covariance is None else term.covariance.levels
    return pd.DataFrame(values * has_variance, levels, term.names)


def _compute_effects(estimate: Estimate, term: RandomEffectTerm) -> np.ndarray:
    (dense, groups), columns = estimate.solution.coefs, slice(term.start, term.stop)
    working = groups[: len(term.levels), columns] if term.is_blocked else dense[columns]
    effects = working.reshape(-1, len(term.names)) @ term.whitening.T
    return effects if term.covariance is None else term.covariance.root @ effects


def _compute_errors(estimate: Estimate, term: RandomEffectTerm) -> np.ndarray:
    builder, columns = estimate.builder, slice(term.start, term.stop)
    inverse = compute_conditional_inverse(estimate.model, estimate.linearized, estimate.solution)
    if term.is_blocked:
        blocks = inverse.groups[: len(term.levels), columns, columns]
    else:
        design, starts = (
            builder.build_design(builder.table),
            [t.start for t in builder.random.ordinary],
        )
        blocks = design.get_level_blocks(
            inverse, len(design.blocks) - len(starts) + starts.index(term.start)
        )
    variances = np.einsum("ai,lij,aj->la", term.whitening, blocks, term.whitening)
    if term.covariance is not None:
        prior = np.sum(term.structure.build_factor(estimate.factor_entries) ** 2, axis=1)
        variances += np.outer(term.covariance.compute_residual_variances()[:-1], prior)
    return np.sqrt(estimate.solution.scale * variances.clip(0))
