"""Plots of marginal means, and of the differences between groups' curves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsmooth.analysis.effects.contrasts import CONTRAST_KINDS
from jaxsmooth.analysis.effects.reference_grid import GridValues, build_grid_values, resolve_columns
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import GRID_SIZE, Predictors
from jaxsmooth.plot.protocols import ContrastResult

DODGE_WIDTH = 0.3  # of the lines of `by`, relative to the distance between levels


def means(
    source: ContrastResult,
    factor: str | None = None,
    by: str | None = None,
    *,
    at: GridValues | None = None,
    level: float = 0.95,
    scale: str = "response",
    ax: canvas.AxesLike = None,
) -> Axes:
    """Plot `source.marginal_means`, with their intervals.

    Args:
        source: A fit or a bootstrap.
        factor: The column on the horizontal axis. It is optional if there is only one factor.
        by: A column with a line for each of its levels.
        at: As in `Fit.marginal_means`.
        level: The coverage probability.
        scale: "response" or "link".
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    factor = _select_factor(source, "factor", factor)
    table = source.marginal_means(factor, by, at=at, level=level, scale=scale)
    lines = [("", table)] if by is None else list(table.groupby(level=0, sort=False, observed=True))
    if len(lines) > canvas.MAX_COLORS:
        raise ValueError(f"by={by!r} has {len(lines)} levels; the limit is {canvas.MAX_COLORS}")
    labels = [canvas.escape_label(name) for name in lines[0][1].index.get_level_values(-1)]

    def draw_panel(ax: Axes) -> None:
        for i, (name, rows) in enumerate(lines):
            x = np.arange(len(rows)) + DODGE_WIDTH * ((i + 0.5) / len(lines) - 0.5)
            style = "o" if by is None else "o-"
            (line,) = ax.plot(x, rows["estimate"], style, label=canvas.escape_label(name))
            ax.vlines(x, rows["lower"], rows["upper"], color=line.get_color(), alpha=0.6)
        step = 1 + len(labels) // canvas.MAX_TICK_LABELS
        ax.set_xticks(np.arange(len(labels))[::step], labels[::step])
        ax.set(xlabel=canvas.escape_label(factor), xlim=(-0.5, len(labels) - 0.5))
        ax.set_ylabel(_describe_scale(source, scale))
        canvas.draw_legend(ax, by)

    return canvas.draw_panels([draw_panel], ax)


def difference(
    source: ContrastResult,
    x: str | None = None,
    by: str | None = None,
    *,
    levels: Sequence[Any] | None = None,
    band: str = "simultaneous",
    level: float = 0.95,
    scale: str = "link",
    ax: canvas.AxesLike = None,
) -> Any:
    """Plot each level's curve minus the first level's, where both have data.

    Other predictors are fixed at their median or mode, and random effects at zero.

    Args:
        source: A fit or a bootstrap.
        x: A numeric column. It is optional if there is only one.
        by: The factor. It is optional if there is only one.
        levels: The reference level, and then those that get a panel. The default is all, in order.
        band: "simultaneous" or "confidence".
        level: The coverage probability.
        scale: "link" or "response".
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    check_choice("band", band, CONTRAST_KINDS)
    predictors, by = Predictors(source._fitted_model), _select_factor(source, "by", by)
    choices = [name for name in predictors.numeric if name != by]
    x = choices[0] if x is None and len(choices) == 1 else x
    check_choice("x", x, choices)
    assert x is not None
    known_levels = build_grid_values(source._fitted_model)[by].tolist()
    selected = known_levels[: canvas.MAX_DEFAULT_PANELS + 1] if levels is None else list(levels)
    if len(selected) < 2 or any(value not in known_levels for value in selected):
        raise ValueError(f"levels must be two or more of {known_levels[:10]}; got {selected!r}")
    numbers, column = predictors.get_values(x), predictors.frame.columns.series[by]

    def draw_panel(value: Any, ax: Axes) -> None:
        pair = value, selected[0]
        observed = [numbers[(column == each).to_numpy(bool)] for each in pair]
        grid = np.linspace(max(map(np.min, observed)), min(map(np.max, observed)), GRID_SIZE)
        rows = (predictors.build_rows(x, grid, {by: each}) for each in pair)
        table = source.contrast(*rows, band, level, scale=scale)
        to_x = canvas.configure_axis(ax.xaxis, x, predictors.time_dtypes[x], numbers)
        (line,) = ax.plot(to_x(grid), table["estimate"], linewidth=1.8)
        canvas.draw_band(ax, to_x(grid), table["lower"], table["upper"], line.get_color())
        canvas.draw_reference_line(ax)
        ax.set_title(canvas.escape_label(f"{by}: {value} − {selected[0]}"), fontsize="medium")
        ax.set_ylabel(f"difference in {_describe_scale(source, scale)}")

    return canvas.draw_panels([partial(draw_panel, value) for value in selected[1:]], ax)


def _select_factor(source: ContrastResult, argument: str, name: str | None) -> str:
    if name is not None:
        return resolve_columns(source._fitted_model, argument, [name])[0]
    predictors = Predictors(source._fitted_model)
    if len(factors := [name for name in predictors.names if name not in predictors.numeric]) != 1:
        raise ValueError(f"Name a column with {argument}=; this model's factors are {factors}")
    return factors[0]


def _describe_scale(source: ContrastResult, scale: str) -> str:
    model = source._fitted_model
    is_link = scale == "link" and not model.has_additive_errors
    return canvas.escape_label(model.encoder.response_name + " (link scale)" * is_link)
