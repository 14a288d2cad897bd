"""Marginal means: the linear predictor, averaged over a grid of the predictors' values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxsmooth.batch.sizes import check_result_size
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.levels import factorize, match_levels
from jaxsmooth.data.variables import Variables
from jaxsmooth.fitting.protocols import FittedModel, LinearMap

MAX_GRID_GIGABYTES = 2

Names: TypeAlias = str | Sequence[str]
GridValues: TypeAlias = Mapping[str, Any]


class MarginalMeans(NamedTuple):
    """`rows.index` has a level for each column of `by`, and then for each of `factors`."""

    rows: LinearMap
    factors: list[str]
    level_count: int  # the number of consecutive rows that share their values of `by`


def build_population_map(model: FittedModel, new: Any, **options: Any) -> LinearMap:
    """The map to the predictions at `new`, with every random effect at 0."""
    if options.get("random"):
        raise ValueError(
            "Contrasts are for the population, so random must be False. For one group's "
            "prediction use fit.interval(new), or subtract the draws of fit.sample_posterior(new)"
        )
    population = {"random": False} if model.encoder.formula.randoms else {}
    return model.build_linear_map(new, **options | population)


def build_marginal_means(
    model: FittedModel, factor: Names, by: Names | None, at: GridValues | None
) -> MarginalMeans:
    """Average with equal weights over the values of every column outside `factor` and `by`.

    The predictor is a sum of terms, so each set of interacting columns is averaged separately, and
    the cost is the sum of those grids' sizes instead of their product. The offset is its mean in
    the data, unless an argument names one of its columns.
    """
    factors, by_columns = (
        resolve_columns(model, "factor", factor),
        resolve_columns(model, "by", by),
    )
    retained = by_columns + factors
    if not factors or len(set(retained)) < len(retained):
        raise ValueError(f"factor and by must name distinct columns; got {factor!r} and {by!r}")
    values = build_grid_values(model, at)

    def average_over(columns: list[str]) -> LinearMap:
        varied = retained + columns
        sizes = [len(values[name]) for name in varied]
        size = 8.0 * math.prod(sizes) * (len(model.coef) + len(values))
        check_result_size(
            f"The grid of {varied}", size, MAX_GRID_GIGABYTES, "Select values with at=."
        )
        codes = dict(zip(varied, np.indices(sizes).reshape(len(sizes), -1), strict=True))
        first = np.zeros(math.prod(sizes), int)
        grid = pd.DataFrame({name: v.take(codes.get(name, first)) for name, v in values.items()})
        rows, shape = build_population_map(model, grid), (-1, math.prod(sizes[len(retained) :]))
        return replace(
            rows,
            matrix=rows.matrix.reshape(*shape, rows.matrix.shape[1]).mean(axis=1),
            offset=np.broadcast_to(rows.offset, len(grid)).reshape(shape).mean(axis=1),
        )

    averaged = [name for name in values if name not in retained and len(values[name]) > 1]
    base = average_over([])
    parts = [average_over(columns) for columns in _group_interacting_columns(model, averaged)]
    index = pd.MultiIndex.from_product([values[name] for name in retained], names=retained)
    offset = base.offset + sum(part.offset - base.offset for part in parts)
    formula, selected = (
        model.encoder.formula,
        {*retained, *resolve_columns(model, "at", list(at or ()))},
    )
    if model.frame.offset is not None and selected.isdisjoint(formula.get_columns(formula.offsets)):
        offset = np.full(len(index), model.frame.offset.mean())
    rows = replace(
        base,
        matrix=base.matrix + sum(part.matrix - base.matrix for part in parts),
        offset=offset,
        index=index if len(retained) > 1 else index.get_level_values(0),
    )
    return MarginalMeans(rows, factors, math.prod(len(values[name]) for name in factors))


def build_grid_values(model: FittedModel, at: GridValues | None = None) -> dict[str, pd.Index]:
    """Each predictor's entry of `at`, or else a factor's levels or a numeric column's mean.

    As in emmeans, a numeric column with two distinct values keeps both.
    """
    encoder, formula = model.encoder, model.encoder.formula
    variables = Variables(formula.variables, model.frame.columns, encoder.state)
    requested = {resolve_columns(model, "at", name)[0]: v for name, v in (at or {}).items()}
    factor_labels = [label for label, levels in encoder.state.levels.items() if levels is not None]
    values = {}
    for name in formula.get_predictor_columns(random=False):
        labels = [label for label in factor_labels if name in formula.get_columns([label])]
        column = model.frame.columns.series[name]
        if name in requested:
            values[name] = _read_requested_values(name, requested[name])
        elif labels or name not in encoder.state.time_dtypes or column.dtype.kind == "b":
            values[name] = levels = factorize(name, column)[1]
            if labels and len(fitted_levels := encoder.state.levels[labels[0]]) == len(levels):  # type: ignore[arg-type]
                order = match_levels(fitted_levels, levels)  # type: ignore[arg-type]
                values[name] = levels[np.argsort(order, kind="stable")]
        else:
            numbers = variables.read_column(name)
            ends = np.unique([numbers.min(), numbers.max()])
            points = ends if np.isin(numbers, ends).all() else [numbers.mean()]
            values[name] = pd.Index(encoder.restore_dtype(name, points))
    return values


def _read_requested_values(name: str, requested: Any) -> pd.Index:
    values = pd.Index(list(requested) if pd.api.types.is_list_like(requested) else [requested])
    if values.empty or values.hasnans or not values.is_unique:
        raise ValueError(f"at[{name!r}] must be distinct values, none missing; got {requested!r}")
    return values


def resolve_columns(model: FittedModel, argument: str, names: Names | None) -> list[str]:
    """The columns that `names` denote. A variable such as `C(dose)` denotes its column."""
    formula, columns = model.encoder.formula, []
    choices = formula.get_predictor_columns(random=False)
    for name in [names] if isinstance(names, str) else names or []:
        if name in formula.variables and len(read := formula.get_columns([name])) == 1:
            name = read[0]
        if name not in choices and name in formula.get_predictor_columns():
            raise ValueError(
                f"{name!r} is only in random terms, and marginal means are for the population. "
                "Use fit.blup() or fit.interval(new) for its groups"
            )
        check_choice(argument, name, choices)
        columns.append(name)
    return columns


def _group_interacting_columns(model: FittedModel, columns: list[str]) -> list[list[str]]:
    """Partition `columns` so that no term reads those of two parts."""
    formula, parts = model.encoder.formula, [[name] for name in columns]
    smooths = [(*term.variables, *filter(None, [term.by])) for term in formula.smooths]
    for labels in [*formula.fixed, *smooths, formula.offsets]:
        read = set(formula.get_columns(labels))
        merged = [name for part in parts if read.intersection(part) for name in part]
        parts = [part for part in [*(p for p in parts if read.isdisjoint(p)), merged] if part]
    return parts
