"""Differences between predictions, as linear maps of a model's parameters."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsmooth.analysis.effects.reference_grid import (
    MAX_GRID_GIGABYTES,
    MarginalMeans,
    build_population_map,
)
from jaxsmooth.analysis.prediction import SCALES
from jaxsmooth.analysis.quantiles import linearize_inverse_link
from jaxsmooth.batch.sizes import check_result_size
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.protocols import FittedModel, LinearMap

CONTRAST_KINDS = ("confidence", "simultaneous")


class ParameterSummary(NamedTuple):
    """The point at which a difference of means is linearized, and its standard errors; (p,)."""

    estimate: np.ndarray
    se: np.ndarray


def select_scale(rows: LinearMap, scale: str) -> LinearMap:
    check_choice("scale", scale, SCALES)
    return rows if scale == "response" else replace(rows, inverse_link=np.asarray)


def build_contrast(
    model: FittedModel,
    new_a: Any,
    new_b: Any,
    scale: str,
    parameters: ParameterSummary,
    **options: Any,
) -> LinearMap:
    """The predictions at `new_a` minus those at `new_b`. Rows are paired by position."""
    first, second = (
        _linearize_rows(build_population_map(model, new, **options), scale, parameters)
        for new in (new_a, new_b)
    )
    counts = len(first.index), len(second.index)
    if counts[0] != counts[1] and min(counts) > 1:
        raise ValueError(
            f"new_a has {counts[0]} rows and new_b has {counts[1]}. They must have the same "
            "number, or one of them a single row"
        )
    index = first.index if counts[0] >= counts[1] else second.index
    offset = np.zeros(len(index)) + first.offset - second.offset
    return LinearMap(first.matrix - second.matrix, None, offset, np.asarray, index)


def build_pairs(means: MarginalMeans, scale: str, parameters: ParameterSummary) -> LinearMap:
    """Each mean minus each later one that has the same values of `by`."""
    rows, count = _linearize_rows(means.rows, scale, parameters), means.level_count
    if count < 2:
        raise ValueError(
            f"{means.factors} has one value in the grid, so there is no pair. For a numeric "
            f"column, list the values to compare: at={{{means.factors[0]!r}: [...]}}"
        )
    size = 4.0 * rows.matrix.size * (count - 1)
    check_result_size("The pairs", size, MAX_GRID_GIGABYTES, "Select levels with at=.")
    starts = np.arange(0, len(rows.index), count)[:, None]
    first, second = ((starts + indices).ravel() for indices in np.triu_indices(count, 1))
    levels = rows.index.to_frame(index=False)
    labels = [" ".join(map(str, row)) for row in levels[means.factors].itertuples(index=False)]
    names = [f"{labels[i]} - {labels[j]}" for i, j in zip(first, second, strict=True)]
    index = pd.Index(names, name="contrast")
    if by := [name for name in levels if name not in means.factors]:
        index = pd.MultiIndex.from_arrays([*(levels[name].iloc[first] for name in by), index])
    offset = np.asarray(rows.offset)
    matrix = rows.matrix[first] - rows.matrix[second]
    return LinearMap(matrix, None, offset[first] - offset[second], np.asarray, index)


def _linearize_rows(rows: LinearMap, scale: str, parameters: ParameterSummary) -> LinearMap:
    """The first-order expansion of the predictions on `scale`, whose inverse link is identity."""
    rows = select_scale(rows, scale)
    if rows.inverse_link is np.asarray:
        return rows
    eta, se = rows.matrix @ parameters.estimate + rows.offset, np.abs(rows.matrix) @ parameters.se
    mean, derivative = linearize_inverse_link(rows.inverse_link, eta, se)
    matrix = np.nan_to_num(derivative)[:, None] * rows.matrix
    return LinearMap(matrix, None, mean - matrix @ parameters.estimate, np.asarray, rows.index)
