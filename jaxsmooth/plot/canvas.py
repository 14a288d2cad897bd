"""Drawing primitives: panels, escaped labels, time axes and subsampled points."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from numpy.typing import ArrayLike

from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.dtype_conversion import TimeDtype, as_times

MAX_POINTS = 5000
EXTREME_COUNT = 25
MAX_TICK_LABELS = 40
MAX_COLORS = 10
MAX_DEFAULT_PANELS = 9
GRAY = "0.35"
_UNIT_SECONDS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}

Panel: TypeAlias = Callable[[Axes], Any]
AxesLike: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None


def draw_panels(panels: Sequence[Panel], ax: AxesLike, height: float = 0.0) -> Any:
    """Draw each panel on its Axes, or else in a new figure with rows at least `height` inches."""
    axes = _create_axes(len(panels), height) if ax is None else np.ravel(np.array(ax, object))
    if len(axes) != len(panels):
        raise ValueError(
            f"This plot has {len(panels)} panel(s), but ax has {len(axes)}. Pass one Axes for "
            "each, or choose panels with term= or names= where the plot takes them"
        )
    for panel, panel_ax in zip(panels, axes, strict=True):
        panel(panel_ax)
    return axes[0] if len(axes) == 1 else axes


def select_names(
    names: str | Sequence[str] | None, choices: Iterable[str], defaults: Sequence[str]
) -> list[str]:
    """The names that get a panel: `names`, which must be among `choices`, or the first defaults."""
    if names is None:
        names = defaults[:MAX_DEFAULT_PANELS]
    selected = [names] if isinstance(names, str) else list(names)
    if not selected:
        raise ValueError("There is nothing to plot: names is empty, or the model has no such term")
    for name in selected:
        check_choice("names", name, list(choices))
    return selected


def _create_axes(count: int, min_height: float) -> np.ndarray:
    from matplotlib import pyplot

    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    width, height = (6.4, 4.0) if count == 1 else (3.7, 3.0)
    size = (columns * width, rows * max(height, min_height))
    figure = pyplot.figure(figsize=size, layout="constrained")
    axes = np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])
    for panel_ax in axes:
        panel_ax.spines[["top", "right"]].set_visible(False)
    return axes


def escape_label(name: object) -> str:
    """A name that matplotlib neither typesets as mathematics nor leaves out of a legend."""
    text = ":".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return " " * text.startswith("_") + text.replace("$", r"\$")


def draw_legend(ax: Axes, title: str | None = None, **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(title=title and escape_label(title), frameon=False, fontsize="small", **options)


def draw_reference_line(ax: Axes, *, x: float | None = None, y: float = 0.0) -> None:
    line, position = (ax.axhline, y) if x is None else (ax.axvline, x)
    line(position, color="0.6", linewidth=0.8, linestyle="--", zorder=0.5)


def configure_axis(
    axis: Axis, name: str, time_dtype: TimeDtype, numbers: np.ndarray
) -> Callable[[ArrayLike], np.ndarray]:
    """Label `axis` for a variable, and return the map from its values to axis coordinates."""
    unit = 1
    if isinstance(time_dtype, pd.TimedeltaIndex):
        span = np.ptp(numbers)
        unit_name = next((u for u, size in _UNIT_SECONDS.items() if span >= 3 * size), "seconds")
        name, unit = f"{name} ({unit_name})", _UNIT_SECONDS[unit_name]
    axis.set_label_text(escape_label(name))
    if not isinstance(time_dtype, pd.DatetimeIndex):
        return lambda values: np.asarray(values) / unit
    axis.axis_date(time_dtype.tz)
    locator = dates.AutoDateLocator(time_dtype.tz, minticks=3, maxticks=7)
    axis.set_major_locator(locator)
    axis.set_major_formatter(dates.ConciseDateFormatter(locator, time_dtype.tz))
    utc = time_dtype.tz_localize(None)
    return lambda values: np.asarray(as_times(np.asarray(values), utc))


def subsample_rows(values: np.ndarray) -> np.ndarray:
    """All rows, or a fixed random sample of them together with those of the extreme values."""
    n = len(values)
    if n <= MAX_POINTS:
        return np.arange(n)
    tail = EXTREME_COUNT
    order = np.argpartition(values, [tail, n - tail])
    sample = np.random.default_rng(0).choice(n - 2 * tail, MAX_POINTS - 2 * tail, False)
    return np.sort(np.r_[order[:tail], order[-tail:], order[tail + sample]])


def draw_points(
    ax: Axes, x: ArrayLike, y: ArrayLike, total_count: int = 0, color: Any = GRAY
) -> None:
    """Points whose size and opacity fall with their number, sampled from `total_count` rows."""
    count = np.size(x)
    size, alpha = np.clip(200 / count**0.5, 5, 16), np.clip(7 / count**0.5, 0.3, 0.6)
    ax.scatter(x, y, size, color=color, alpha=alpha, linewidths=0, rasterized=count > 1000)
    if total_count > count:
        draw_note(ax, f"{count:,} of {total_count:,} rows")


def draw_note(ax: Axes, text: str) -> None:
    ax.set_title(text, loc="right", fontsize="x-small", color=GRAY)


def draw_histogram(ax: Axes, values: np.ndarray) -> None:
    bins = int(np.clip(2 * len(values) ** (1 / 3), 8, 80))
    # Values that differ only by rounding would give bins of no width.
    margin = 1e-9 * np.abs(values).max()
    counts, edges = np.histogram(values, bins, (values.min() - margin, values.max() + margin))
    ax.stairs(counts, edges, fill=True, color="C0", alpha=0.5)


def draw_rug(ax: Axes, x: np.ndarray) -> None:
    x = np.unique(x)
    style = {"color": GRAY, "linewidth": 0.5, "alpha": np.clip(100 / len(x), 0.05, 0.6)}
    ax.vlines(x, 0, 0.025, transform=ax.get_xaxis_transform(), rasterized=len(x) > 1000, **style)


def draw_band(ax: Axes, x: np.ndarray, lower: ArrayLike, upper: ArrayLike, color: Any) -> None:
    ax.fill_between(x, lower, upper, color=color, alpha=0.22, linewidth=0)


def draw_estimates(ax: Axes, names: Iterable[object], table: pd.DataFrame, label: str) -> None:
    """A row for each estimate, with its interval. Large tables are subsampled evenly."""
    count = len(table)
    rows = np.unique(np.linspace(0, count - 1, min(count, MAX_POINTS // 5)).round().astype(int))
    subset, has_labels = table.iloc[rows], count <= MAX_TICK_LABELS
    ax.hlines(rows, subset["lower"], subset["upper"], color="C0", alpha=0.6 if has_labels else 0.2)
    ax.plot(subset["estimate"], rows, "o", color="C0", markersize=4 if has_labels else 1.5)
    draw_reference_line(ax, x=0)
    if has_labels:
        ax.set_yticks(rows, [escape_label(name) for name in names], fontsize="small")
    else:
        ax.set_yticks([])
        ax.set_ylabel(f"{count:,} estimates")
    ax.set(xlabel=escape_label(label), ylim=(count - 0.5, -0.5))


def get_estimates_height(count: int) -> float:
    return 0.8 + 0.17 * count if count <= MAX_TICK_LABELS else 0.0
