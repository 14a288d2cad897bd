"""Diagnostic plots of a fit: its residuals, outliers and concurvity, and its criterion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import cbook
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from jaxsmooth.analysis.diagnostics.autocorrelation import compute_autocorrelation
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.numerics.distributions import compute_t_quantile
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.variables import Factor
from jaxsmooth.fitting.protocols import FittedModel
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import Predictors
from jaxsmooth.plot.protocols import FormulaResult, Result

MAX_OUTLIER_LABELS = 5
TREND_BINS = 20
JITTER = 0.2


def residuals(fit: Result, *, ax: canvas.AxesLike = None) -> Any:
    """Plot the residuals and their magnitudes against the fit, with a Q–Q plot and a histogram.

    They are deviance residuals, which for additive errors are √weight·(y − fitted). Lines join
    their means in bins of the fitted values.

    Args:
        fit: A result of `js.fit` or `js.ridge`.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, (4,).
    """
    model = fit._fitted_model
    values, fitted = model.compute_deviance_residuals(), model.fitted.to_numpy()
    label = _get_residual_label(model)

    def draw_against_fitted(y: np.ndarray, label: str, ax: Axes) -> None:
        _draw_trend(ax, fitted, y, np.asarray)
        ax.set(xlabel="fitted", ylabel=label)

    def draw_histogram(ax: Axes) -> None:
        canvas.draw_histogram(ax, values)
        ax.set(xlabel=label, ylabel="rows")

    panels = [
        partial(draw_against_fitted, values, label),
        partial(draw_against_fitted, np.abs(values), f"absolute {label}"),
        partial(_draw_normal_quantiles, values, label),
        draw_histogram,
    ]
    return canvas.draw_panels(panels, ax)  # type: ignore[arg-type]


def covariates(
    fit: Result, names: str | Sequence[str] | None = None, *, ax: canvas.AxesLike = None
) -> Any:
    """Plot the deviance residuals against each predictor, with their means in bins or levels.

    Args:
        fit: A result of `js.fit` or `js.ridge`.
        names: Columns that the formula reads. The default is the first nine outside random terms.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    model = fit._fitted_model
    predictors, values = Predictors(model), model.compute_deviance_residuals()
    choices = model.encoder.formula.get_predictor_columns()

    def draw_panel(name: str, ax: Axes) -> None:
        is_random_slope = name in predictors.time_dtypes and name not in predictors.names
        if name in predictors.numeric or is_random_slope:
            x = predictors.get_values(name)
            _draw_trend(
                ax,
                x,
                values,
                canvas.configure_axis(ax.xaxis, name, predictors.time_dtypes[name], x),
            )
        else:
            _draw_level_means(ax, name, predictors.get_factor(name), values)
        ax.set_ylabel(_get_residual_label(model))

    selected = canvas.select_names(names, choices, predictors.names or choices)
    return canvas.draw_panels([partial(draw_panel, name) for name in selected], ax)


def autocorrelation(
    fit: Result,
    max_lag: int | None = None,
    time: Any = None,
    by: Any = None,
    *,
    level: float = 0.95,
    ax: canvas.AxesLike = None,
) -> Axes:
    """Plot the residuals' autocorrelation, with the pointwise band of independent errors.

    Args:
        fit: A result of `js.fit` or `js.ridge`.
        max_lag: As in `Fit.autocorrelation`.
        time: As in `Fit.autocorrelation`.
        by: As in `Fit.autocorrelation`.
        level: The coverage probability.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    check_level(level)
    table = compute_autocorrelation(fit._fitted_model, max_lag, time, by)
    lags, margin = table.index.to_numpy(), compute_t_quantile(np.inf, level) * table["se"]

    def draw_panel(ax: Axes) -> None:
        ax.vlines(lags, 0, table["estimate"], color="C0")
        ax.plot(lags, table["estimate"], "o", color="C0", markersize=4)
        ax.bar(lags, 2 * margin, 1, -margin, color=canvas.GRAY, alpha=0.15, linewidth=0)
        canvas.draw_reference_line(ax)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="lag", ylabel="residual autocorrelation")

    return canvas.draw_panels([draw_panel], ax)


def concurvity(fit: FormulaResult, *, ax: canvas.AxesLike = None) -> Axes:
    """Plot `fit.concurvity()`.

    Args:
        fit: A result of `js.fit`.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    table = fit.concurvity()
    if table.empty:
        raise ValueError("Concurvity is a property of smooths, and this model has none")

    def draw_panel(ax: Axes) -> None:
        rows = np.arange(len(table))
        ax.barh(rows, table["worst"], color="C0", alpha=0.25, label="worst")
        ax.barh(rows, table["observed"], 0.4, color="C0", label="observed")
        ax.set_yticks(rows, [canvas.escape_label(name) for name in table.index])
        ax.set(xlabel="concurvity", xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
        canvas.draw_legend(ax)

    return canvas.draw_panels([draw_panel], ax, canvas.get_estimates_height(len(table)))


def outliers(fit: Result, *, ax: canvas.AxesLike = None) -> Any:
    """Draw box plots of the response and the residuals, and each row's robust weight.

    The rows with the lowest weights are labeled.

    Args:
        fit: A result of `js.ridge`, or of `js.fit` with `family="huber"`.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, (3,).
    """
    model = fit._fitted_model
    weights = model.compute_robust_weights()
    if weights is None:
        raise ValueError('Huber weights need family="huber"; for this fit use kind="residuals"')
    # Huber's weights are exactly 1 for most rows, whereas nearly all bisquare weights are below 1.
    threshold = 1 if (weights == 1).mean() >= 0.5 else 0.5

    def draw_weights(ax: Axes) -> None:
        rows = canvas.subsample_rows(weights)
        colors = np.where(weights[rows] < threshold, "C3", canvas.GRAY)
        canvas.draw_points(ax, rows, weights[rows], len(weights), colors)
        for row in rows[np.argsort(weights[rows])[:MAX_OUTLIER_LABELS]]:
            if weights[row] < threshold:
                name, position = canvas.escape_label(model.frame.index[row]), (row, weights[row])
                ax.annotate(name, position, (3, 3), textcoords="offset points", fontsize="x-small")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        ax.set(xlabel="row", ylabel="robust weight", ylim=(0, 1.05))

    response = partial(_draw_box, model.frame.y, model.encoder.response_name)
    residual = partial(_draw_box, model.compute_deviance_residuals(), "residual")
    return canvas.draw_panels([response, residual, draw_weights], ax)


def criterion(
    fit: FormulaResult,
    term: str | None = None,
    log_lam_grid: ArrayLike | None = None,
    *,
    ax: canvas.AxesLike = None,
) -> Any:
    """Plot `fit.criterion` against λ, and mark the fitted λ.

    Args:
        fit: A result of `js.fit`.
        term: A label of `fit.lam`. The default is a panel for each.
        log_lam_grid: Natural logarithms of λ, (g,).
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    if fit.lam.empty:
        raise ValueError("This model has no λ to vary")
    if term is not None:
        check_choice("term", term, list(fit.lam.index))

    def draw_panel(name: str, ax: Axes) -> None:
        scores = fit.criterion(log_lam_grid, name)
        lam = np.exp(scores.index.to_numpy())
        ax.plot(lam, scores, linewidth=1.8)
        if lam.min() <= fit.lam[name] <= lam.max():
            canvas.draw_reference_line(ax, x=fit.lam[name])
        canvas.draw_note(ax, f"λ = {fit.lam[name]:.3g}")
        ax.set(xscale="log", xlabel=canvas.escape_label(f"λ of {name}"))
        ax.set_ylabel(f"{str(scores.name).upper()} criterion")

    return canvas.draw_panels(
        [partial(draw_panel, name) for name in ([term] if term else fit.lam.index)], ax
    )


def _get_residual_label(model: FittedModel) -> str:
    return "residual" if model.has_additive_errors else "deviance residual"


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray, to_x: Callable) -> None:
    """The points, and a line through their means in bins of `x`."""
    rows = canvas.subsample_rows(y)
    canvas.draw_points(ax, to_x(x[rows]), y[rows], len(y))
    bins = int(np.clip(len(y) // 20, 2, TREND_BINS))
    bin_index = np.searchsorted(np.quantile(x[rows], np.arange(1, bins) / bins), x)
    counts = np.bincount(bin_index)
    x_means, y_means = (np.bincount(bin_index, v)[counts > 0] / counts[counts > 0] for v in (x, y))
    ax.plot(to_x(x_means), y_means, color="C0", linewidth=1.5)
    canvas.draw_reference_line(ax)


def _draw_level_means(ax: Axes, name: str, factor: Factor, y: np.ndarray) -> None:
    (codes, levels), rows = factor, canvas.subsample_rows(y)
    jitter = np.random.default_rng(0).uniform(-JITTER, JITTER, len(rows))
    canvas.draw_points(ax, codes[rows] + jitter, y[rows], len(y))
    ax.plot(np.bincount(codes, y) / np.bincount(codes), "_", color="C0", markersize=18, mew=2)
    canvas.draw_reference_line(ax)
    ticks = np.arange(len(levels))[:: 1 + (len(levels) - 1) // canvas.MAX_COLORS]
    ax.set_xticks(ticks, [canvas.escape_label(levels[i]) for i in ticks], fontsize="small")
    ax.set_xlabel(canvas.escape_label(name))


def _draw_normal_quantiles(values: np.ndarray, label: str, ax: Axes) -> None:
    from scipy.special import ndtr, ndtri

    ordered, n = np.sort(values), len(values)
    ranks = np.arange(n)
    if n > canvas.MAX_POINTS:  # evenly spaced on the axis, so that the tails are complete
        ranks = np.unique((n * ndtr(np.linspace(1, -1, 500) * ndtri(0.5 / n))).astype(int))
    canvas.draw_points(ax, ndtri((ranks + 0.5) / n), ordered[ranks], n)
    low, high = np.quantile(ordered, [0.25, 0.75])
    ax.axline((0, (low + high) / 2), slope=(high - low) / (2 * ndtri(0.75)), color="C0", lw=1.5)
    ax.set(xlabel="normal quantile", ylabel=label)


def _draw_box(values: np.ndarray, label: str, ax: Axes) -> None:
    (box,) = cbook.boxplot_stats(values)
    box["fliers"] = box["fliers"][canvas.subsample_rows(box["fliers"])]
    flier_style = {"markersize": 4, "markerfacecolor": "C3", "markeredgewidth": 0, "alpha": 0.6}
    ax.bxp([box], widths=0.4, flierprops=flier_style, medianprops={"color": "C0", "linewidth": 1.8})
    ax.set(xticks=[], ylabel=canvas.escape_label(label))
