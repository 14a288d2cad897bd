"""Plots of estimates: coefficients, random effects, the ridge trace and bootstrap replicates."""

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
from jaxsmooth.plot.protocols import BootstrapResult, FormulaResult, Result, ShrinkageResult

MAX_DEFAULT_COEFFICIENTS = 9
MAX_TRACES = 200


def coefficients(source: Result, *, level: float = 0.95, ax: canvas.AxesLike = None) -> Axes:
    """Plot the parametric rows of `source.interval()`, without the intercept if there are others.

    Args:
        source: A fit or a bootstrap.
        level: The coverage probability.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    names = source._fitted_model.encoder.fixed_names
    if not names:
        raise ValueError("This model has no parametric coefficients")
    names = [name for name in names if name != "Intercept"] or names
    table = source.interval(level=level).loc[names]
    draw_panel = partial(canvas.draw_estimates, names=names, table=table, label="coefficient")
    return canvas.draw_panels([draw_panel], ax, canvas.get_estimates_height(len(names)))


def blups(
    fit: FormulaResult, term: str | None = None, *, level: float = 0.95, ax: canvas.AxesLike = None
) -> Any:
    """Plot the sorted random effects, with normal intervals from `blup(se=True)`.

    Args:
        fit: A result of `js.fit`.
        term: As in `Fit.blup`. The default is every grouping factor, or else every smooth.
        level: The coverage probability.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    from scipy.special import ndtri

    check_level(level)
    groups = list(
        dict.fromkeys(effect.group for effect in fit._fitted_model.encoder.formula.randoms)
    )
    smooths = [component.label for component in fit._estimate.builder.spec.components]
    panels, height = [], 0.0
    for name in [term] if term else groups or smooths:
        values, errors = fit.blup(name), fit.blup(name, se=True)
        if isinstance(values, pd.Series):
            values, errors = values.to_frame("coefficient"), errors.to_frame("coefficient")
        else:
            order = np.argsort(-values.to_numpy()[:, 0], kind="stable")
            values, errors = values.iloc[order], errors.iloc[order]
        for j, column in enumerate(values):
            center, margin = values.iloc[:, j], ndtri((1 + level) / 2) * errors.iloc[:, j]
            table = pd.DataFrame(
                {"estimate": center, "lower": center - margin, "upper": center + margin}
            )
            label = f"{name}: {column}"
            panels.append(
                partial(canvas.draw_estimates, names=values.index, table=table, label=label)
            )
        height = max(height, canvas.get_estimates_height(len(values)))
    if not panels:
        raise ValueError("This model has no random effects or smooths, so it has no BLUPs")
    return canvas.draw_panels(panels, ax, height)


def trace(
    fit: ShrinkageResult,
    ks: Sequence[float] | None = None,
    *,
    standardized: bool = True,
    ax: canvas.AxesLike = None,
) -> Axes:
    """Plot `fit.trace(ks)`, and mark the fitted k. The legend names the ten largest coefficients.

    Args:
        fit: A result of `js.ridge`.
        ks: The values of k, (m,). The default is a logarithmic grid that contains the fitted k.
        standardized: Whether to use correlation form instead of the data's units.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes.
    """
    if ks is None:
        log_k = np.log10(fit.k) if 1e-12 < fit.k < 1e12 else 0.0
        ks = np.logspace(min(-5, log_k - 1), max(2, log_k + 1), 57).tolist()
    table = fit.trace(ks, standardized).drop(columns="Intercept", errors="ignore").sort_index()
    largest = table.abs().max().nlargest(MAX_TRACES).index

    def draw_panel(ax: Axes) -> None:
        for name in largest[: canvas.MAX_COLORS]:
            ax.plot(table.index, table[name], label=canvas.escape_label(name))
        for name in largest[canvas.MAX_COLORS :]:
            ax.plot(table.index, table[name], color="0.75", linewidth=0.6, zorder=1)
        is_log = table.index[0] > 0
        ax.set(xscale="log" if is_log else "linear", xlabel="k")
        ax.set_ylabel("standardized coefficient" if standardized else "coefficient")
        canvas.draw_reference_line(ax)
        if table.index[0] <= fit.k <= table.index[-1]:
            ax.axvline(fit.k, color="0.2", linewidth=1, linestyle=":", label=f"k = {fit.k:.3g}")
        canvas.draw_legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))

    return canvas.draw_panels([draw_panel], ax)


def distributions(
    boot: BootstrapResult,
    names: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: canvas.AxesLike = None,
) -> Any:
    """Draw histograms of the replicates, and mark the original estimate and the central interval.

    Args:
        boot: A result of `fit.bootstrap()`.
        names: Coefficients, variance components, "edf", "sigma", or "penalty: " and a column of
            `boot.lam`. The default is the first parametric coefficients, edf and sigma.
        level: The coverage probability.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    check_level(level)
    replication, records = boot._refits.replication, boot._refits.get_successful_records()

    def collect_quantities(record: dict[str, Any]) -> dict[str, Any]:
        values = dict(
            zip(replication.coef_names, replication.coef_map @ record["parameters"].T, strict=True)
        )
        values |= {"edf": record["edf"], "sigma": record["sigma"]}
        values |= zip(
            (f"penalty: {name}" for name in replication.lam_names), record["lam"].T, strict=True
        )
        if replication.component_names:
            values |= zip(replication.component_names, record["components"].T, strict=True)
        return values

    replicates, estimates = collect_quantities(records), collect_quantities(replication.estimate)
    if names is None:
        varying = [name for name in ("edf", "sigma") if np.ptp(replicates[name]) > 1e-9]
        names = [*boot._fitted_model.encoder.fixed_names[:MAX_DEFAULT_COEFFICIENTS], *varying]
    panels = []
    for name in [names] if isinstance(names, str) else names:
        check_choice("names", name, replicates)
        values, estimate = replicates[name], estimates[name]
        if name.startswith("penalty: "):
            with np.errstate(divide="ignore"):
                name, values, estimate = f"log10 of {name}", np.log10(values), np.log10(estimate)
        panels.append(partial(_draw_distribution, name, values, float(estimate), level))
    return canvas.draw_panels(panels, ax)


def _draw_distribution(
    name: str, values: np.ndarray, estimate: float, level: float, ax: Axes
) -> None:
    finite = values[np.isfinite(values)]
    if len(finite):
        canvas.draw_histogram(ax, finite)
        for limit in np.quantile(values, [(1 - level) / 2, (1 + level) / 2], method="nearest"):
            canvas.draw_reference_line(ax, x=limit)
    ax.axvline(estimate, color="0.1", linewidth=1.4)
    ax.set(xlabel=canvas.escape_label(name), ylabel="replicates")
    if len(finite) < len(values):
        canvas.draw_note(ax, f"{len(values) - len(finite):,} of {len(values):,} not finite")
