"""Which factors of a term are coded by contrasts, and which by an indicator for every level.

The column space is that of R's `model.matrix`. Columns that are structurally collinear in R, as in
`y ~ f:g`, are omitted.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

from jaxsmooth.data.variables import Factor, Variables
from jaxsmooth.formula.parser import Term

NUMERIC, INDICATORS = "numeric", "indicators"
CENTERED = "centered"  # differences from the first level, in columns that sum to 0 over the levels

# Each variable's label, with NUMERIC, INDICATORS or the name of its contrasts.
Product = tuple[tuple[str, str], ...]
# Each term, with the products of coded variables that form its columns.
Coding = tuple[tuple[Term, tuple[Product, ...]], ...]


def choose_coding(terms: Sequence[Term], variables: Variables) -> Coding:
    """Choose the coding of `terms`. A boolean is a factor whose one contrast is its value."""
    contrasts, ordered = {}, []
    for label in dict.fromkeys(itertools.chain(*terms)):
        if isinstance(variables.evaluate_term(label), Factor):
            options = variables.expressions[label].factor
            requested = None if options is None else options.contrast
            contrasts[label] = requested or "treatment"
            if requested is None and label in variables.state.ordered_factors:
                ordered.append(label)
        elif variables.is_boolean(label):
            contrasts[label] = NUMERIC
    indicator_factors = _find_indicator_factors(terms, contrasts)
    subspaces = {
        frozenset(subspace)
        for term, factors in zip(terms, indicator_factors, strict=True)
        for subspace in _list_subspaces(term, factors)
    }
    for label in ordered:
        # Where a margin is absent the column space depends on the contrasts, so use R's default.
        if any(subspace - {label} not in subspaces for subspace in subspaces):
            contrasts[label] = "poly"
    return build_coding(terms, contrasts, indicator_factors)


def build_coding(
    terms: Sequence[Term], contrasts: Mapping[str, str], indicator_factors: Sequence[set[str]]
) -> Coding:
    """Code each term with the columns that it adds to the span of the terms before it.

    `contrasts` has an entry for each factor, and `indicator_factors` has one for each term.
    """
    spanned: set[frozenset[str]] = set()
    coding = []
    for term, factors in zip(terms, indicator_factors, strict=True):
        subspaces = _list_subspaces(term, factors)
        added = [subspace for subspace in subspaces if frozenset(subspace) not in spanned]
        spanned.update(map(frozenset, added))
        products = [
            tuple((label, contrasts.get(label, NUMERIC)) for label in subspace)
            for subspace in added
        ]
        coding.append((term, tuple(_merge_products(products))))
    return tuple(coding)


def center_coding(coding: Coding, variables: Variables) -> Coding:
    """`coding` with `CENTERED` contrasts, under which a term averages over the other factors."""

    def center_code(label: str, code: str) -> tuple[str, str]:
        is_numeric = code == NUMERIC and not variables.is_boolean(label)
        return label, code if is_numeric or code == INDICATORS else CENTERED

    return tuple(
        (term, tuple(tuple(itertools.starmap(center_code, product)) for product in products))
        for term, products in coding
    )


def _find_indicator_factors(terms: Sequence[Term], factors: Collection[str]) -> list[set[str]]:
    """R's rule: a factor gets contrasts if an earlier term contains the rest of its term.

    Without an intercept, the first term that has factors uses indicators. `terms` is sorted by
    order, so a term that contains such a margin has at most one more variable.
    """
    margins: set[frozenset[str]] = {frozenset()}
    needs_intercept = () not in terms
    indicator_factors = []
    for term in terms:
        labels = frozenset(term)
        term_factors = {label for label in term if label in factors}
        indicator_factors.append(
            {label for label in term_factors if needs_intercept or labels - {label} not in margins}
        )
        needs_intercept = needs_intercept and not term_factors
        margins.update([labels, *(labels - {label} for label in term)])
    return indicator_factors


def _list_subspaces(term: Term, indicator_factors: set[str]) -> list[Term]:
    """The term's span as a direct sum: a factor's indicators span its contrasts and a constant."""
    choices = [((label,), ()) if label in indicator_factors else ((label,),) for label in term]
    return [sum(parts, ()) for parts in itertools.product(*choices)]


def _merge_products(products: list[Product]) -> list[Product]:
    """Replace each pair `A` and `A:contrasts(f)` with `A:indicators(f)`, lowest order first."""
    merged: list[Product] = []
    for product in sorted(products, key=len):
        pairs = (
            (margin, i)
            for margin in merged
            for i, (_, code) in enumerate(product)
            if code != INDICATORS and product[:i] + product[i + 1 :] == margin
        )
        if (pair := next(pairs, None)) is None:
            merged.append(product)
        else:
            margin, i = pair
            merged.remove(margin)
            combined = (*product[:i], (product[i][0], INDICATORS), *product[i + 1 :])
            merged = _merge_products([*merged, combined])
    return merged
