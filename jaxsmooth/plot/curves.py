"""The response against one predictor, with the curves and bands of one or more fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsmooth.analysis.prediction import INTERVAL_KINDS
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import Predictors
from jaxsmooth.plot.protocols import Result

MAX_GROUP_CURVES = 50
LINE_STYLES = ("-", "--", "-.", ":")


def curve(
    fits: Any,
    x: str | None = None,
    by: str | None = None,
    *,
    band: str | None = "confidence",
    level: float = 0.95,
    points: bool | None = None,
    ax: canvas.AxesLike = None,
) -> Axes:
    """Plot the mean response against one predictor.

    Other predictors are fixed at their median or mode, and random effects at zero.

    Args:
        fits: A fit or a bootstrap; or several to overlay, as a list or a dict by label.
        x: A numeric column. It is optional if there is only one.
        by: A column with a curve for each of its levels.
        band: "confidence", "simultaneous", "prediction" or None.
        level: The coverage probability.
        points: Whether to show the first fit's data. The default is True if no predictor is fixed.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    results = _label_results(fits)
    predictors = Predictors(next(iter(results.values()))._fitted_model)
    x, by = _select_columns(predictors, x, by)
    if band is not None:
        check_choice("band", band, INTERVAL_KINDS)
    for other in (source._fitted_model.encoder for source in results.values()):
        if other.response_name != predictors.encoder.response_name:
            raise ValueError(
                f"Overlaid fits need one response; got {predictors.encoder.response_name!r} and "
                f"{other.response_name!r}"
            )
    codes, levels = (None, [None]) if by is None else predictors.get_factor(by)
    if len(levels) > canvas.MAX_COLORS:
        raise ValueError(f"by={by!r} has {len(levels)} levels; the limit is {canvas.MAX_COLORS}")
    if points is None:
        points = set(predictors.names) <= {x, by}
    numbers, grid, y = predictors.get_values(x), predictors.build_grid(x), predictors.frame.y
    response = predictors.encoder.response_name

    def draw_panel(ax: Axes) -> None:
        to_x = canvas.configure_axis(ax.xaxis, x, predictors.time_dtypes[x], numbers)
        to_y = canvas.configure_axis(ax.yaxis, response, predictors.time_dtypes.get(response), y)
        if predictors.is_logged(x):
            ax.set_xscale("log")
        colors = []
        for i, (name, source) in enumerate(results.items()):
            model = source._fitted_model
            model_predictors = Predictors(model)
            population = {"random": False} if model.encoder.formula.randoms else {}
            for j, value in enumerate(levels):
                x_values = grid if codes is None else _clip_grid(grid, numbers[codes == j])
                new = model_predictors.build_rows(x, x_values, {} if by is None else {by: value})
                label = ", ".join(str(part) for part in (name, value) if part is not None)
                style: dict[str, Any] = {
                    "ls": LINE_STYLES[i % 4],
                    "label": canvas.escape_label(label),
                }
                mean = model.predict(new, random=False)
                (line,) = ax.plot(to_x(x_values), to_y(mean), linewidth=1.8, zorder=3, **style)
                colors.append(line.get_color())
                if band is not None:
                    table = source.interval(new, band, level, **population)
                    canvas.draw_band(
                        ax, to_x(x_values), to_y(table.lower), to_y(table.upper), colors[-1]
                    )
        rows = canvas.subsample_rows(y)
        if points:
            color = canvas.GRAY if codes is None else [colors[code] for code in codes[rows]]
            canvas.draw_points(ax, to_x(numbers[rows]), to_y(y[rows]), len(y), color)
            if not isinstance(fits, Sequence | Mapping) and fits._has_group_intervals:
                _draw_group_curves(ax, fits._fitted_model, predictors, x, to_x, to_y)
        else:
            canvas.draw_rug(ax, to_x(numbers[rows]))
        canvas.draw_legend(ax, by)

    return canvas.draw_panels([draw_panel], ax)


def is_one_curve(model: FittedModel) -> bool:
    """Whether the predictors are one numeric column, and at most one factor with few levels."""
    predictors = Predictors(model)
    extra = len(predictors.names) - 1 - (_get_single_factor(predictors) is not None)
    return len(predictors.numeric) == 1 and extra == 0


def _get_single_factor(predictors: Predictors) -> str | None:
    factors = [name for name in predictors.names if name not in predictors.numeric]
    is_single = (
        len(factors) == 1 and len(predictors.get_factor(factors[0]).levels) <= canvas.MAX_COLORS
    )
    return factors[0] if is_single else None


def _select_columns(predictors: Predictors, x: str | None, by: str | None) -> tuple[str, Any]:
    if x is None:
        if len(predictors.numeric) != 1:
            raise ValueError(
                f"A curve needs one numeric predictor, and this fit has {predictors.numeric}. "
                'Name one with x=, or use kind="terms"'
            )
        x = predictors.numeric[0]
    check_choice("x", x, predictors.numeric)
    if by is None:
        return x, _get_single_factor(predictors)
    check_choice("by", by, [name for name in predictors.names if name != x])
    return x, by


def _label_results(fits: Any) -> dict[Any, Result]:
    if isinstance(fits, Sequence):
        labels = [fit._fitted_model.encoder.formula.text for fit in fits]
        if len(set(labels)) < len(labels):
            labels = [f"{i}: edf {fit._fitted_model.edf:.1f}" for i, fit in enumerate(fits, 1)]
        fits = dict(zip(labels, fits, strict=True))
    results = dict(fits) if isinstance(fits, Mapping) else {None: fits}
    if not results:
        raise ValueError("There are no fits to draw")
    return results


def _clip_grid(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.unique(grid.clip(values.min(), values.max()))


def _draw_group_curves(
    ax: Axes, model: FittedModel, predictors: Predictors, x: str, to_x: Callable, to_y: Callable
) -> None:
    """A thin line for each of a few groups, if the curve depends only on the group."""
    formula = predictors.encoder.formula
    others = [name for name in formula.get_predictor_columns() if name != x]
    factors = formula.get_columns(label for term in formula.randoms for label in term.factors)
    if len(others) != 1 or others != factors:
        return
    codes, levels = predictors.get_factor(others[0])
    if len(levels) > MAX_GROUP_CURVES:
        return
    numbers = predictors.get_values(x)
    grid = predictors.build_grid(x)
    for code, group in enumerate(levels):
        x_values = _clip_grid(grid, numbers[codes == code])
        mean = model.predict(predictors.build_rows(x, x_values, {others[0]: group}))
        ax.plot(to_x(x_values), to_y(mean), color="0.6", linewidth=0.6, alpha=0.7, zorder=0.8)
