"""Whether one model is a special case of another, judged from their columns."""

import numpy as np

from jaxsmooth.analysis.column_spaces import build_orthonormal_map, compute_cross_products
from jaxsmooth.analysis.nested.likelihoods import count_parameters
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.model_builder import ModelBuilder

SPAN_TOLERANCE = 1e-8  # on the fraction of a column's sum of squares that a projection loses


def describe_model(estimate: Estimate) -> str:
    formula, dispersion = estimate.builder.encoder.formula, estimate.builder.dispersion
    parts = [formula.text] + ([] if formula.correlation is None else [formula.correlation.label])
    if dispersion is not None:
        parts.append(f"log σ ~{dispersion.encoder.formula.text.partition('~')[2]}")
    return ", ".join(parts)


def check_testable(estimate: Estimate) -> None:
    """Raise ValueError if the fit does not maximize a likelihood."""
    if not estimate.family.has_likelihood:
        raise ValueError(
            f"The {estimate.family.name} family has no likelihood to compare. For Wald tests of "
            "the larger model's terms, use fit.anova() and fit.terms"
        )
    if estimate.builder.dispersion is not None and estimate.builder.dispersion.lam_names:
        raise ValueError(
            f"{describe_model(estimate)!r} penalizes its model for log σ, so its likelihood is not "
            "a maximum. Use unpenalized terms there, such as ns(x, 3), or compare fit.aic"
        )
    if estimate.settings.lam is not None:
        raise ValueError(
            f"{describe_model(estimate)!r} has a fixed lam, but the likelihood-ratio test "
            "estimates every λ. Fit it without lam"
        )


def check_nested(small: Estimate, large: Estimate) -> None:
    """Raise ValueError unless `small` restricts `large`, on the same rows."""
    names = f"{describe_model(small)!r} and {describe_model(large)!r}"
    if difference := _find_data_difference(small.builder.table, large.builder.table):
        raise ValueError(f"{names} {difference}, so their likelihoods are not comparable")
    if reason := _find_nesting_violation(small, large):
        raise ValueError(f"{names} are not nested: {reason}. js.compare ranks any fits by AIC")


def _find_data_difference(small: ModelFrame, large: ModelFrame) -> str | None:
    if small.n != large.n:
        return f"use different rows ({small.n} and {large.n}; drop those that either lacks)"
    if not np.array_equal(small.y, large.y):
        return "have different responses, or different rows or row orders"
    weights = [1 if frame.weights is None else frame.weights for frame in (small, large)]
    return "have different weights" if np.any(weights[0] != weights[1]) else None


def _find_nesting_violation(small: Estimate, large: Estimate) -> str | None:
    first, second = small.builder, large.builder
    families = [(each.family.name, each.family.link_function.name) for each in (small, large)]
    if families[0] != families[1]:
        return f"their families and links are {families[0]} and {families[1]}"
    if term := _find_unspanned_term(first, second):
        return f"the second does not contain {term}"
    for i, effect in enumerate(first.random.terms):
        if not any(_contains_effect(first, i, second, j) for j in range(len(second.random.terms))):
            return f"the second does not contain ({effect.label})"
    if first.encoder.formula.correlation not in (None, second.encoder.formula.correlation):
        return "the second does not have the first's residual correlation"
    if first.dispersion is not None and (
        second.dispersion is None or _find_unspanned_term(first.dispersion, second.dispersion)
    ):
        return "the second does not contain the first's model for log σ"
    if count_parameters(small) == count_parameters(large):
        return "they have the same number of parameters"
    return None


def _find_unspanned_term(small: ModelBuilder, large: ModelBuilder) -> str | None:
    """A term of `small` outside the span of `large`. Unpenalized columns must stay unpenalized."""
    offsets = [
        np.zeros(b.table.n) if b.table.offset is None else b.table.offset for b in (small, large)
    ]
    designs = [builder.spec.build_design(builder.table) for builder in (large, small)]
    difference = DesignMatrix.from_matrix((offsets[0] - offsets[1])[:, None])
    products, size = compute_cross_products([*designs, difference]), large.spec.size
    is_spanned = np.where(
        np.append(small.spec.unpenalized, True),
        _find_spanned_columns(products, np.flatnonzero(large.spec.unpenalized))[size:],
        _find_spanned_columns(products, np.arange(size))[size:],
    )
    terms = small.encoder.fixed_terms | {
        c.label: slice(c.start, c.stop) for c in small.spec.components
    }
    terms["the first's offset"] = slice(-1, None)
    return next((label for label, columns in terms.items() if not is_spanned[columns].all()), None)


def _contains_effect(small: ModelBuilder, i: int, large: ModelBuilder, j: int) -> bool:
    """Whether random term j of `large` has the groups of term i of `small`, and its columns."""
    inner, outer = small.table.randoms[i], large.table.randoms[j]
    pair_count = len(
        np.unique(inner.codes.astype(np.int64) * (outer.codes.max() + 1) + outer.codes)
    )
    if not pair_count == len(np.unique(inner.codes)) == len(np.unique(outer.codes)):
        return False
    covariances = small.random.terms[i].covariance, large.random.terms[j].covariance
    first, second = (np.zeros(0) if each is None else each.matrix for each in covariances)
    if not np.array_equal(first, second):
        return False
    columns = outer.values @ large.random.terms[j].whitening
    products = compute_cross_products(
        [DesignMatrix.from_matrix(np.hstack([columns, inner.values]))]
    )
    return bool(_find_spanned_columns(products, np.arange(columns.shape[1])).all())


def _find_spanned_columns(products: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The mask of the columns that those at `indices` span."""
    retained = np.sum((build_orthonormal_map(products, indices).T @ products) ** 2, axis=0)
    return retained >= (1 - SPAN_TOLERANCE) * products.diagonal()
