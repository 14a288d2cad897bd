"""The power, coverage and other performance curves of a simulation study."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.plot import canvas
from jaxsmooth.plot.protocols import StudyResult
from jaxsmooth.resampling.studies.performance import MEASURES

ERROR_BAR_MULTIPLIER = 1.96


def study(
    source: StudyResult,
    kind: str = "power",
    truth: Any = None,
    *,
    x: str | None = None,
    names: str | Sequence[str] | None = None,
    level: float = 0.95,
    null: float = 0.0,
    ax: canvas.AxesLike = None,
) -> Any:
    """Plot a measure of `source.performance` against a setting, with 95% Monte Carlo intervals.

    Each estimand has a panel, and each combination of the other settings has a line.

    Args:
        source: A result of `js.simulate`.
        kind: "power", "coverage", "bias", "rmse", "empirical_se", "model_se" or "summed_mse".
        truth: As in `performance`. Coverage, bias and the squared errors require it.
        x: The setting on the horizontal axis. The default is the numeric one with the most values.
        names: The estimands. The default is the first nine that have this measure.
        level: As in `performance`. A dashed line marks the nominal power or coverage.
        null: As in `performance`.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    check_choice("kind", kind, MEASURES)
    table = source.performance(truth, level, null)
    available = list(table.loc[table[kind].notna(), "estimand"].unique())
    if not available:
        raise ValueError(
            f"No estimand has a value of {kind!r}. Power requires a p-value or an interval; "
            "coverage, an interval and truth=; bias and the squared errors, truth="
        )
    names = canvas.select_names(names, available, available)
    counts = {name: table[name].nunique(dropna=False) for name in source.settings}
    if x is not None:
        check_choice("x", x, counts)
    x = x or max(
        counts,
        key=lambda name: (counts[name] > 1, _is_numeric(table[name]), counts[name]),
        default="estimand",
    )
    others = [name for name, count in counts.items() if name != x and count > 1]
    reference = {"power": 1 - level, "coverage": level, "bias": 0.0}.get(kind)
    draw_panel = partial(_draw_measure, kind, x, others, reference)
    panels = [partial(draw_panel, table[table["estimand"] == name]) for name in names]
    return canvas.draw_panels(panels, ax)


def _is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and values.notna().all()


def _draw_measure(
    kind: str, x: str, others: list[str], reference: float | None, table: pd.DataFrame, ax: Axes
) -> None:
    if _is_numeric(table[x]):
        positions = table[x]
    else:
        codes, levels = pd.factorize(table[x], use_na_sentinel=False)
        positions = pd.Series(codes, table.index)
        ax.set_xticks(range(len(levels)), [canvas.escape_label(level) for level in levels])
    lines = table.groupby(others, sort=False, dropna=False) if others else [((), table)]
    for values, line in lines:
        ordered = positions[line.index].sort_values()
        ax.errorbar(
            ordered,
            line[kind][ordered.index],
            ERROR_BAR_MULTIPLIER * line[f"{kind}_mcse"][ordered.index],
            marker="o",
            markersize=4,
            label=canvas.escape_label(", ".join(map(str, values))),
        )
    if reference is not None:
        canvas.draw_reference_line(ax, y=reference)
    ax.set(xlabel=canvas.escape_label(x), ylabel=kind)
    ax.set_title(canvas.escape_label(table["estimand"].iloc[0]), fontsize="medium")
    canvas.draw_legend(ax, ", ".join(others))
