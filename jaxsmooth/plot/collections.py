"""Plots of the fits of `js.fit_many`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import Predictors
from jaxsmooth.plot.protocols import ManyFitsResult
from jaxsmooth.resampling.fitted_models import FormulaModel

MAX_CURVES = 200
P_VALUE_BINS = 20


def curves(fits: ManyFitsResult, *, x: str | None = None, ax: canvas.AxesLike = None) -> Axes:
    """Plot the population's mean curve of each fit, for up to 200 evenly spaced fits.

    Args:
        fits: A result of `js.fit_many`.
        x: A numeric column. It is optional if there is only one. Other predictors are at their
            median or most frequent level.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    collection, numeric = fits._collection, list_numeric_predictors(fits)
    if x is None and len(numeric) != 1:
        raise ValueError(f"A curve needs one numeric predictor. Name one of {numeric} with x=")
    name = x or numeric[0]
    check_choice("x", name, numeric)
    step, lines = -(-len(collection.labels) // MAX_CURVES), []
    for design in collection.designs:
        if len(indices := design.indices[::step]) and indices[0] % step == 0:
            predictors = Predictors(FormulaModel(design.estimate))
            grid = predictors.build_grid(name)
            new = predictors.build_rows(name, grid, {})
            means = design.predict(new, "response", False, slice(None, None, step))
            lines += [(index, grid, mean) for index, mean in zip(indices, means, strict=True)]
    if not lines:
        raise ValueError("None of the selected fits has a curve; see .status")

    def draw_panel(ax: Axes) -> None:
        numbers = np.concatenate([grid for _, grid, _ in lines])
        to_x = canvas.configure_axis(ax.xaxis, name, predictors.time_dtypes[name], numbers)
        for index, grid, mean in lines:
            style: dict[str, Any] = {"color": "C0", "linewidth": 0.8, "alpha": 0.4}
            if len(lines) <= canvas.MAX_COLORS:
                style = {"label": canvas.escape_label(collection.get_label(index))}
            ax.plot(to_x(grid), mean, **style)
        ax.set_ylabel("mean response")
        if predictors.is_logged(name):
            ax.set_xscale("log")
        if step > 1:
            canvas.draw_note(ax, f"{len(lines):,} of {len(collection.labels):,} fits")
        canvas.draw_legend(ax)

    return canvas.draw_panels([draw_panel], ax)


def coefficients(
    fits: ManyFitsResult,
    names: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: canvas.AxesLike = None,
) -> Any:
    """Plot each coefficient's sorted estimates, with normal intervals from `fits.se`.

    Args:
        fits: A result of `js.fit_many`.
        names: Columns of `fits.coef`. The default is the first nine parametric ones.
        level: The coverage probability.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    from scipy.special import ndtri

    check_level(level)
    coef, margins, panels = fits.coef, ndtri((1 + level) / 2) * fits.se, []
    parametric = fits._collection.designs[0].estimate.builder.encoder.fixed_names
    for name in canvas.select_names(names, coef.columns, parametric):
        center = coef[name].dropna().sort_values(ascending=False)
        margin = margins[name][center.index]
        table = pd.DataFrame(
            {"estimate": center, "lower": center - margin, "upper": center + margin}
        )
        panels.append(partial(canvas.draw_estimates, names=table.index, table=table, label=name))
    return canvas.draw_panels(panels, ax, canvas.get_estimates_height(len(coef)))


def p_values(
    fits: ManyFitsResult, names: str | Sequence[str] | None = None, *, ax: canvas.AxesLike = None
) -> Any:
    """Draw a histogram of each term's p-values. A dashed line marks the uniform distribution.

    Args:
        fits: A result of `js.fit_many`.
        names: Columns of `fits.p_value`. The default is the first nine.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    table = fits.p_value

    def draw_panel(name: str, ax: Axes) -> None:
        counts, edges = np.histogram(table[name].dropna(), P_VALUE_BINS, (0, 1))
        ax.stairs(counts, edges, fill=True, color="C0", alpha=0.5)
        canvas.draw_reference_line(ax, y=counts.mean())
        ax.set(xlabel=canvas.escape_label(f"p-value of {name}"), ylabel="fits")

    selected = canvas.select_names(names, table.columns, table.columns)
    return canvas.draw_panels([partial(draw_panel, name) for name in selected], ax)


def list_numeric_predictors(fits: ManyFitsResult) -> list[str]:
    return Predictors(FormulaModel(fits._collection.designs[0].estimate)).numeric
