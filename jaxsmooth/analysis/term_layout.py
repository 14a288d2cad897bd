"""A formula's terms as the arrays that `core.inference` takes."""

import numpy as np

from jaxsmooth.core.inference.layout import TermLayout
from jaxsmooth.data.terms.coding import center_coding
from jaxsmooth.data.terms.parametric import build_parametric_design
from jaxsmooth.data.variables import Variables
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings

SPAN_TOLERANCE = 1e-6  # on the fraction of a column's mean square that a projection loses


def build_term_layout(builder: ModelBuilder, settings: FitSettings) -> TermLayout:
    spec, components = builder.spec, builder.spec.components
    starts, stops = np.array([[each.start, each.stop] for each in components], int).reshape(-1, 2).T
    columns = starts[:, None] + np.arange((stops - starts).max(initial=0))
    level_counts = [np.count_nonzero(np.bincount(data.codes)) for data in builder.table.randoms]
    return TermLayout(
        np.ones(spec.size),
        spec.diagonals,
        np.where(columns < stops[:, None], columns, -1),
        np.float64(spec.fixed_effect_functionals.shape[1]),
        np.array(level_counts, float),
        tuple(term.structure for term in builder.random.terms),
        tuple(_uses_variance_test(builder, component.term) for component in components),
        len(spec.lam_names if settings.lam is None else builder.lam_names),
    )


def get_term_labels(builder: ModelBuilder) -> list[str]:
    """The parametric terms without the intercept, and then the smooth components."""
    parametric = list(builder.encoder.fixed_terms)[builder.encoder.has_intercept :]
    return parametric + [component.label for component in builder.spec.components]


def build_hypotheses(builder: ModelBuilder) -> tuple[np.ndarray, ...]:
    """Each parametric term's type 3 hypothesis, on the parametric working coefficients.

    Its rows are differences from the first level, averaged with equal weights over the levels of
    the factors that the term interacts with. They are the same under any contrasts.
    """
    encoder, count = builder.encoder, len(builder.spec.center)
    to_coef = _compute_centered_coefficient_map(builder)
    if to_coef is None:
        to_coef = builder.spec.to_coef[:count, :count]
    return tuple(to_coef[rows] for rows in encoder.fixed_terms.values())[encoder.has_intercept :]


def _compute_centered_coefficient_map(builder: ModelBuilder) -> np.ndarray | None:
    """The map to the coefficients of centered contrasts; None without factors.

    It is also None if a margin is absent, so that other contrasts would give another model.
    """
    encoder, frame, spec = builder.encoder, builder.table, builder.spec
    assert encoder.fixed_coding is not None
    variables = Variables(encoder.formula.variables, frame.columns, encoder.state)
    coding = center_coding(encoder.fixed_coding, variables)
    if coding == encoder.fixed_coding:
        return None
    columns = build_parametric_design(coding, variables).matrix
    if encoder.has_intercept:
        columns[:, 1:] -= columns[:, 1:].mean(axis=0)
    working = (frame.fixed - spec.center) @ spec.whitening
    products = working.T @ columns
    to_working = np.linalg.solve(working.T @ working, products)
    retained = np.sum(products * to_working, axis=0) / np.sum(columns**2, axis=0)
    return None if (retained < 1 - SPAN_TOLERANCE).any() else np.linalg.inv(to_working)


def _uses_variance_test(builder: ModelBuilder, index: int) -> bool:
    """Whether centered smooth `index` is fully penalized and shares no variable with another.

    That test would detect the smoothing bias of an overlapping smooth as an effect. Under
    `select=True` it rejects twice as often as it should, so those smooths keep the Wald test.
    """
    terms = list(builder.encoder.formula.smooths)
    term = terms.pop(index)
    nullities = [basis.nullity for basis in builder.spec.margins[index]]
    if term.is_interaction:
        has_null_space = min(nullities) > 1
    else:
        has_null_space = max(nullities) > 1 or builder.table.smooths[index].by is not None
    is_fully_penalized = not (has_null_space or term.is_unpenalized)
    return is_fully_penalized and all(
        set(term.variables).isdisjoint(other.variables) for other in terms
    )
