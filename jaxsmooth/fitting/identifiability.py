"""Whether the data identify a model's variance parameters.

The response's covariance is Σ θₖVₖ, over each variance, each covariance and the residual.
With P the projection that removes the fixed effects, θ is identified if and only if the matrices
PVₖP are linearly independent. They are compared through their products with random vectors, which
cost O(n) each.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.columns.design_spec import build_selection_matrix
from jaxsmooth.fitting.columns.random_effects import RandomEffectTerm
from jaxsmooth.fitting.columns.whitening import update_r_factor
from jaxsmooth.fitting.model_builder import ModelBuilder

TOLERANCE = 1e-9  # of the independent part of PVₖP, relative to the norm of Vₖ
SUBSET_ROWS, SUBSET_GROUPS = 256, 16


class _Component(NamedTuple):
    """V = ZᵢKZⱼ' + ZⱼKZᵢ' for the columns of a term's standard deviations `first` and `second`."""

    term: int | None  # its index among the random terms; None for the residual
    first: int = 0
    second: int = 0


def check_identifiability(builder: ModelBuilder, has_residual: bool, is_lam_fixed: bool) -> None:
    """Raise ValueError, naming a random term, unless every estimated variance is identified."""
    terms, n = builder.random.terms, builder.table.n
    random = [
        _Component(index, first, second)
        for index, term in enumerate(terms)
        if not (term.structure.is_penalty and is_lam_fixed)
        for first in range(term.structure.deviation_count)
        for second in range(first + 1)
        if second == first or (second, first) in term.structure.get_pairs()
    ]
    if not random:
        return
    nullity = builder.spec.fixed_effect_functionals.shape[1]
    # The fixed effects cannot span this many groups, and the two together cannot span the rows.
    is_scalar = len(terms) == len(terms[0].names) == 1 and builder.table.randoms[0].values.all()
    if is_scalar and terms[0].covariance is None and nullity < len(terms[0].levels) < n - nullity:
        return
    components = [_Component(None)] * has_residual + random
    # Independence on a subset of the rows implies it on all, so most models need only a few groups.
    subset_size = SUBSET_ROWS + 4 * nullity
    if n > 4 * subset_size:
        rows = _select_rows(builder, subset_size)
        if _find_dependence(builder, components, rows) is None:
            return
    if (dependence := _find_dependence(builder, components, slice(None))) is not None:
        raise ValueError(_format_message(terms, dependence))


def _select_rows(builder: ModelBuilder, count: int) -> np.ndarray:
    """About `count` rows, from a few groups of the factor with the most levels."""
    level_counts = [len(term.levels) for term in builder.random.terms]
    codes = builder.table.randoms[int(np.argmax(level_counts))].codes
    rows = np.flatnonzero(codes < max(max(level_counts) * count // len(codes), SUBSET_GROUPS))
    return rows[:: max(len(rows) // count, 1)]


def _take_rows(frame: ModelFrame, rows: np.ndarray | slice) -> ModelFrame:
    """The predictors of `frame` at `rows`. Its other fields keep every row."""
    arrays = (frame.fixed, frame.smooths, frame.randoms)
    fixed, smooths, randoms = jax.tree.map(lambda values: values[rows], arrays)
    return replace(frame, fixed=fixed, smooths=smooths, randoms=randoms)


def _find_dependence(
    builder: ModelBuilder, components: list[_Component], rows: np.ndarray | slice
) -> list[_Component] | None:
    """The first linearly dependent set of components, ending with the one that completes it."""
    frame, spec = builder.table, builder.spec
    subset = _take_rows(frame, rows)
    unpenalized = spec.build_design(subset).multiply(build_selection_matrix(spec.unpenalized))
    vectors, singular_values, _ = np.linalg.svd(unpenalized, full_matrices=False)
    fixed = vectors[:, singular_values > 1e-12 * singular_values.max(initial=0)]
    columns = [
        data.values @ term.whitening
        for term, data in zip(builder.random.terms, subset.randoms, strict=True)
    ]

    def apply_component(component: _Component, vector: np.ndarray) -> np.ndarray:
        if component.term is None:
            return vector if frame.weights is None else vector / frame.weights[rows]
        indices = builder.random.terms[component.term].structure.deviation_indices
        firsts, seconds = (columns[component.term].T[indices == j] for j in component[1:])
        pairs = zip(firsts, seconds, strict=True)
        return np.sum([apply_pair(component.term, *pair, vector) for pair in pairs], axis=0)

    def apply_pair(
        term: int, first: np.ndarray, second: np.ndarray, vector: np.ndarray
    ) -> np.ndarray:
        codes = subset.randoms[term].codes
        sums = np.array([np.bincount(codes, column * vector) for column in (second, first)])
        if (covariance := builder.random.terms[term].covariance) is not None:
            sums = sums @ covariance.matrix[: sums.shape[1], : sums.shape[1]]
        return first * sums[0, codes] + second * sums[1, codes]

    def project_out_fixed(values: np.ndarray) -> np.ndarray:
        return values - fixed @ (fixed.T @ values)

    count, generator = len(components), np.random.default_rng(0)
    r_factor: np.ndarray = np.zeros((count, count))
    norms, rank = np.full(count, 1e-300), -1
    # Each vector raises the rank, with probability 1, until it is that of the matrices.
    while True:
        vector = generator.standard_normal(len(fixed))
        product_norms = [np.linalg.norm(apply_component(part, vector)) for part in components]
        norms = np.hypot(norms, product_norms)
        projected = project_out_fixed(vector)
        products = np.column_stack([apply_component(part, projected) for part in components])
        r_factor = update_r_factor(r_factor, project_out_fixed(products))
        scaled = r_factor / norms
        previous_rank, rank = rank, np.linalg.matrix_rank(scaled, TOLERANCE)
        if rank == count:
            return None
        if rank <= previous_rank:
            break
    size = next(
        k for k in range(1, count + 1) if np.linalg.matrix_rank(scaled[:, :k], TOLERANCE) < k
    )
    coefficients = np.linalg.svd(scaled[:, :size])[2][-1]
    is_involved = np.abs(coefficients) > 1e-6
    return [components[k] for k in np.flatnonzero(is_involved)]


def _format_message(terms: tuple[RandomEffectTerm, ...], dependence: list[_Component]) -> str:
    last = dependence[-1]
    if last.term is None:
        return "The fixed effects fit every row exactly, so no variance can be estimated"
    term = terms[last.term]
    others = [
        f"({terms[index].label})"
        for index in dict.fromkeys(component.term for component in dependence)
        if index not in (None, last.term)
    ]
    if dependence[0].term is None:
        cause = f"they are confounded with {' and '.join([*others, 'the residual variance'])}"
        remedy = "Use fewer random effects per group, or more observations of each group."
    elif others:
        cause = f"they are confounded with those of {' and '.join(others)}"
        remedy = "Remove one of these terms."
    elif len(dependence) == 1 and last.first == last.second:
        cause = f"the fixed effects already span its effects for the levels of {term.group!r}"
        remedy = (
            f"Remove either those random effects or the fixed terms that encode {term.group!r}."
        )
    else:
        cause = f"its columns {term.names} do not vary enough within the groups"
        remedy = "Remove the slopes that are constant within groups, or the correlations (with ||)."
    return f"({term.label}): the data do not identify this term's variances: {cause}. {remedy}"
