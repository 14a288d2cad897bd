"""The dense design of parametric terms, and the names of its columns."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.data.terms.coding import CENTERED, INDICATORS, NUMERIC, Coding
from jaxsmooth.data.transforms import evaluate_polynomials, fit_polynomials
from jaxsmooth.data.variables import Factor, Variables
from jaxsmooth.formula.expressions import Expression
from jaxsmooth.formula.parser import Term, format_term

MAX_COLUMNS = 5_000
MAX_ENTRIES = 200_000_000


class ParametricDesign(NamedTuple):
    matrix: np.ndarray  # (n, c), stored column by column
    names: list[str]
    terms: dict[str, slice]


def build_parametric_design(coding: Coding, variables: Variables) -> ParametricDesign:
    """Build the columns of the coded terms."""
    terms = tuple(term for term, _ in coding)
    values = {
        label: variables.evaluate_term(label) for label in dict.fromkeys(itertools.chain(*terms))
    }
    widths = [
        sum(
            math.prod(_count_columns(values[label], code) for label, code in product)
            for product in products
        )
        for _, products in coding
    ]
    _check_size(terms, widths, variables.n)
    if terms == ((),):  # an intercept alone takes no memory
        name = format_term(())
        return ParametricDesign(np.broadcast_to(1.0, (variables.n, 1)), [name], {name: slice(0, 1)})

    products_by_column: list[tuple[_Column, ...]] = []
    names: list[str] = []
    slices = {}
    for (term, products), width in zip(coding, widths, strict=True):
        if width:
            slices[format_term(term)] = slice(len(names), len(names) + width)
        for product in products:
            coded = [
                _build_coded_columns(variables.expressions[label], values[label], code)
                for label, code in product
            ]
            # The first variable of an interaction varies fastest.
            for reversed_parts in itertools.product(*reversed(coded)):
                products_by_column.append(reversed_parts)
                names.append(format_term(tuple(part.name for part in reversed(reversed_parts))))
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two coefficients would be named {duplicate!r}; rename a column or level")
    return ParametricDesign(_multiply_columns(products_by_column, variables.n), names, slices)


class _Column(NamedTuple):
    """One coded column: `values`, or for a factor the value of each level, indexed by `codes`."""

    name: str
    values: np.ndarray
    codes: np.ndarray | None = None

    def evaluate(self) -> np.ndarray:
        if self.codes is None:
            return self.values
        return get_namespace(self.codes).take(self.values, self.codes, mode="clip")


def _multiply_columns(products: list[tuple[_Column, ...]], n: int) -> np.ndarray:
    """A column for each product. NumPy fills one array, so that it needs no second copy."""
    xp = get_namespace(products)
    if xp is not np:
        ones = xp.ones(n)
        return xp.column_stack(
            [math.prod((part.evaluate() for part in parts), start=ones) for parts in products]
        )
    columns = np.empty((len(products), n))
    for column, parts in zip(columns, products, strict=True):
        column[:] = parts[0].evaluate() if parts else 1.0
        for part in parts[1:]:
            column *= part.evaluate()
    return columns.T


def _count_columns(value: np.ndarray | Factor, code: str) -> int:
    if isinstance(value, Factor):
        return len(value.levels) - (code != INDICATORS)
    return 2 if code == INDICATORS else math.prod(value.shape[1:])


def _check_size(terms: tuple[Term, ...], widths: list[int], n: int) -> None:
    total = sum(widths)
    if total > MAX_COLUMNS or total * n > MAX_ENTRIES:
        widest = format_term(terms[widths.index(max(widths))])
        raise ValueError(
            f"The parametric terms need {total:,} columns of {n:,} rows ({total * n * 8e-9:,.1f} "
            f"GB); the limit is {MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. The widest "
            f"term is {widest!r}, with {max(widths):,}. In jaxsmooth.fit, a factor with many "
            "levels can be a random effect, (1 | g)"
        )


def _build_coded_columns(
    variable: Expression, value: np.ndarray | Factor, code: str
) -> list[_Column]:
    label = variable.label
    if isinstance(value, Factor):
        suffixes, columns = _build_contrasts(variable, value.levels, code)
        pairs = zip(suffixes, columns, strict=True)
        return [_Column(f"{label}[{suffix}]", column, value.codes) for suffix, column in pairs]
    if code == CENTERED:
        return [_Column(label, value - 0.5)]
    if code != NUMERIC:
        return [_Column(f"{label}[False]", 1 - value), _Column(f"{label}[True]", value)]
    if value.ndim == 1:
        return [_Column(label, value)]
    return [_Column(f"{label}[{power}]", column) for power, column in enumerate(value.T, 1)]


def _build_contrasts(
    variable: Expression, levels: pd.Index, code: str
) -> tuple[list[str], Sequence[np.ndarray]]:
    """The suffix of each column's name, and the column's value at each level."""
    labels, count, index = levels.tolist(), len(levels), np.arange(len(levels))
    reference = None if variable.factor is None else variable.factor.reference
    if reference is not None and reference not in labels:
        raise ValueError(f"{variable.label}: {reference!r} is not among the levels {labels[:10]}")
    if code == INDICATORS:
        return [f"{level}" for level in labels], [index == i for i in index]
    if code == CENTERED:
        return [f"{level}" for level in labels[1:]], [(index == i) - 1 / count for i in index[1:]]
    if code == "poly":
        suffixes = [".L", ".Q", ".C", *(f"^{degree}" for degree in range(4, count))]
        polynomials = evaluate_polynomials(1.0 * index, fit_polynomials(1.0 * index, count - 1))
        return suffixes[: count - 1], list(polynomials.T)
    omitted = count - 1 if code == "sum" else 0 if reference is None else labels.index(reference)
    compute_column = {
        "treatment": lambda i: index == i,
        "sum": lambda i: 1.0 * (index == i) - (index == omitted),
        "helmert": lambda i: 1.0 * i * (index == i) - (index < i),
        "diff": lambda i: i / count - (index < i),
    }[code]
    retained = np.delete(index, omitted)
    return [f"{code[0].upper()}.{labels[i]}" for i in retained], [
        compute_column(i) for i in retained
    ]
