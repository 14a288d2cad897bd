"""The bases of a formula's smooths, within the limit on the number of columns."""

from contextlib import nullcontext
from math import prod

import numpy as np

from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.bases.registry import get_basis_class
from jaxsmooth.core.model.builder import MAX_COLUMNS
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.formula.parser import SmoothTerm
from jaxsmooth.runtime.settings import use_serial_blas

MIN_DEFAULT_K = 10

Margins = tuple[tuple[Basis, ...], ...]  # for each smooth, the basis of each of its margins


def check_column_count(subject: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"{subject} has {column_count:,} columns to factor, and the limit is {MAX_COLUMNS:,}. "
            "Use a smaller k or fewer levels; the largest grouping factor, and the factors that it "
            "is nested in, are not counted."
        )


def select_margins(
    terms: tuple[SmoothTerm, ...], frame: ModelFrame, level_counts: list[int]
) -> Margins:
    """Each smooth's bases. The default k's lower bound falls while coefficients outnumber rows."""
    for min_default_k in range(MIN_DEFAULT_K, 3, -1):
        margins = tuple(
            tuple(_select_basis(term, i, data.x, min_default_k) for i in range(len(term.bs)))
            for term, data in zip(terms, frame.smooths, strict=True)
        )
        column_count = frame.fixed.shape[1] + sum(
            count * prod(basis.size for basis in bases)
            for count, bases in zip(level_counts, margins, strict=True)
        )
        if column_count - sum(level_counts) <= frame.n:  # centering removes a column per component
            break
    check_column_count("This model", column_count)
    return margins


def _select_basis(
    term: SmoothTerm, margin: int, x: tuple[np.ndarray, ...], min_default_k: int
) -> Basis:
    basis_class, options = get_basis_class(term.bs[margin]), term.get_basis_options(margin)
    check_column_count(term.label, basis_class.get_requested_size(options))
    columns = x[margin : margin + 1] if term.is_tensor else x
    with use_serial_blas() if basis_class.needs_serial_blas else nullcontext():
        return basis_class.from_columns(options, columns, min_default_k)
