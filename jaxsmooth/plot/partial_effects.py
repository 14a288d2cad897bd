"""Partial effects: each term's part of the linear predictor."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxsmooth.analysis.prediction import compute_half_widths
from jaxsmooth.batch.intervals import check_level
from jaxsmooth.core.design.blocks import multiply_block
from jaxsmooth.core.model.spec import SmoothInput
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.data.variables import Factor
from jaxsmooth.fitting.columns.design_spec import SmoothComponent
from jaxsmooth.formula.parser import format_term
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import GRID_SIZE, Predictors
from jaxsmooth.plot.protocols import FormulaResult
from jaxsmooth.plot.random_curves import build_curve_panels

SURFACE_GRID_SIZE = 60
CONTOUR_COUNT = 14
MIN_EFFECT_RANGE = 0.01  # in residual standard deviations, or in units of the link
MAX_DATA_DISTANCE = 0.15  # a fraction of a surface's side; more distant points are masked
MAX_PARAMETRIC_PANELS = 9


def terms(
    fit: FormulaResult,
    term: str | list[str] | None = None,
    *,
    band: str | None = "confidence",
    level: float = 0.95,
    points: bool = False,
    ax: canvas.AxesLike = None,
) -> Any:
    """Plot each term's partial effect on the link scale.

    A smooth is drawn against its variable, such as log(x), with a numeric `by` fixed at 1. A smooth
    of several variables is a contour map of the first two, with any others at their medians. Its
    colors span the values at the data, and regions far from the data are blank.

    Args:
        fit: A result of `js.fit`.
        term: A label or a list of labels. The default is every term.
        band: "confidence", "simultaneous" or None.
        level: The coverage probability.
        points: Whether to add partial residuals to each curve that has no numeric `by`.
        ax: The Axes to draw on, one for each panel. The default is a new figure.

    Returns:
        The Axes, or an array with one for each panel.
    """
    check_level(level)
    if band is not None:
        check_choice("band", band, ("confidence", "simultaneous"))
    if points and not fit._estimate.family.has_additive_errors:
        raise ValueError('Partial residuals need additive errors; use kind="residuals"')
    effects = _EffectPanels(fit, band, level, points)
    panels = effects.build_smooth_panels() | build_curve_panels(fit)
    panels |= effects.build_parametric_panels(term is not None)
    if not panels:
        raise ValueError('This model has no terms to draw; use kind="blups" or "coefficients"')
    selected = list(panels) if term is None else [term] if isinstance(term, str) else term
    for name in selected:
        check_choice("term", name, panels)
    return canvas.draw_panels([panels[name] for name in selected], ax)


class _EffectPanels:
    def __init__(self, fit: FormulaResult, band: str | None, level: float, points: bool) -> None:
        self.model, self.band, self.level, self.points = fit._fitted_model, band, level, points
        self.estimate, self.spec = fit._estimate, fit._estimate.builder.spec
        self.encoder, self.frame = self.model.encoder, self.model.frame
        self.predictors = Predictors(self.model)
        self.rows = canvas.subsample_rows(self.frame.y)
        # A term that the fit has removed is drawn as zero, not magnified to fill its axes.
        unit = self.model.residuals.std() if self.estimate.family.has_additive_errors else 1
        self.min_limit = MIN_EFFECT_RANGE * unit

    def build_smooth_panels(self) -> dict[str, canvas.Panel]:
        panels: dict[str, canvas.Panel] = {}
        for i, term in enumerate(self.encoder.formula.smooths):
            components = [component for component in self.spec.components if component.term == i]
            if len(term.variables) == 1:
                panels[term.label] = partial(self._draw_smooth, components)
            else:
                panels |= {
                    component.label: partial(self._draw_surface, component)
                    for component in components
                }
        return panels

    def build_parametric_panels(self, unlimited: bool) -> dict[str, canvas.Panel]:
        """Terms in one numeric column, such as x + I(x^2), share a panel."""
        formula, names = self.encoder.formula, np.array(self.encoder.fixed_names)
        panels: dict[str, canvas.Panel] = {}
        by_column: dict[str, list[int]] = {}
        for term in formula.fixed:
            if not term or format_term(term) not in self.encoder.fixed_terms:
                continue
            indices = np.arange(len(names))[self.encoder.fixed_terms[format_term(term)]]
            first, *others = formula.get_columns(term)
            if not others and first in self.predictors.numeric:
                by_column.setdefault(first, []).extend(indices)
                panels[first] = partial(self._draw_numeric, first, by_column[first])
            elif len(term) == 1 and self.encoder.state.levels[term[0]] is not None:
                panels[term[0]] = partial(self._draw_factor, term[0], indices)
            else:
                panels[format_term(term)] = partial(self._draw_coefficients, indices)
        if len(panels) > MAX_PARAMETRIC_PANELS and not unlimited:
            indices = np.flatnonzero(names != "Intercept")
            return {"coefficients": partial(self._draw_coefficients, indices)}
        return panels

    def _compute_interval(self, matrix: np.ndarray) -> pd.DataFrame:
        """The estimates and limits of `matrix @ estimate.parameters`."""
        center = matrix @ self.estimate.parameters
        margin = (
            compute_half_widths(self.estimate, matrix, self.band, self.level) if self.band else 0.0
        )
        return pd.DataFrame(
            {"estimate": center, "lower": center - margin, "upper": center + margin}
        )

    def _build_component_matrix(
        self, component: SmoothComponent, x: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        codes = None if component.level is None else np.full(len(x[0]), component.level, np.int32)
        inputs = (SmoothInput(x, None, codes),) * len(self.frame.smooths)
        block = self.spec.build_block(replace(self.frame, smooths=inputs), component.term)
        columns = multiply_block(block, self.spec.local_bases[component.term])
        start = next(other.start for other in self.spec.components if other.term == component.term)
        return np.pad(columns, [(0, 0), (start, self.spec.size - start - columns.shape[1])])

    def _get_component_rows(self, component: SmoothComponent) -> np.ndarray:
        codes = self.frame.smooths[component.term].by_codes
        return (
            np.arange(self.frame.n) if codes is None else np.flatnonzero(codes == component.level)
        )

    def _configure_axis(self, axis: Any, name: str, numbers: np.ndarray) -> Any:
        return canvas.configure_axis(axis, name, self.predictors.time_dtypes.get(name), numbers)

    def _draw_line(self, ax: Axes, x_values: np.ndarray, table: pd.DataFrame, **style: Any) -> Any:
        (line,) = ax.plot(x_values, table["estimate"], linewidth=1.8, zorder=3, **style)
        canvas.draw_band(ax, x_values, table["lower"], table["upper"], line.get_color())
        return line.get_color()

    def _decorate_axes(self, ax: Axes, x: np.ndarray, label: str) -> None:
        canvas.draw_rug(ax, x)
        canvas.draw_reference_line(ax)
        ax.set_ylabel(canvas.escape_label(label))

    def _compute_partial_residuals(self, rows: np.ndarray, effect: np.ndarray) -> np.ndarray:
        return effect + self.model.residuals.to_numpy()[rows]

    def _draw_smooth(self, components: list[SmoothComponent], ax: Axes) -> None:
        i = components[0].term
        term, data = self.encoder.formula.smooths[i], self.frame.smooths[i]
        (x,), levels = data.x, self.encoder.by_levels[i]
        to_x = self._configure_axis(ax.xaxis, term.variables[0], x)
        for component in components:
            rows = self._get_component_rows(component)
            grid = np.linspace(x[rows].min(), x[rows].max(), GRID_SIZE)
            table = self._compute_interval(self._build_component_matrix(component, (grid,)))
            if len(components) > canvas.MAX_COLORS:
                ax.plot(to_x(grid), table["estimate"], color="C0", linewidth=0.8, alpha=0.6)
                continue
            label = "" if levels is None or component.level is None else levels[component.level]
            color = self._draw_line(ax, to_x(grid), table, label=canvas.escape_label(label))
            if self.points and data.by is None and len(rows := np.intersect1d(rows, self.rows)):
                effect = np.interp(x[rows], grid, table["estimate"])
                y = self._compute_partial_residuals(rows, effect)
                canvas.draw_points(ax, to_x(x[rows]), y, color=color if levels else canvas.GRAY)
        self._decorate_axes(ax, to_x(x[self.rows]), term.label)
        if data.by is None and np.abs(ax.get_ylim()).max() < self.min_limit:
            ax.set_ylim(-self.min_limit, self.min_limit)
        canvas.draw_legend(ax, term.by)

    def _draw_surface(self, component: SmoothComponent, ax: Axes) -> None:
        from scipy.spatial import KDTree

        names = self.encoder.formula.smooths[component.term].variables
        rows_in_level = self._get_component_rows(component)
        a, b, *rest = (x[rows_in_level] for x in self.frame.smooths[component.term].x)
        rows = canvas.subsample_rows(a)
        observed = np.column_stack([a[rows], b[rows]])
        low, span = np.array([a.min(), b.min()]), np.array([np.ptp(a) or 1, np.ptp(b) or 1])
        unit = np.stack(np.meshgrid(*[np.linspace(0, 1, SURFACE_GRID_SIZE)] * 2), -1).reshape(-1, 2)
        grid = low + span * unit
        fixed_values = [np.full(len(grid), np.median(x)) for x in rest]
        matrix = self._build_component_matrix(component, (*grid.T, *fixed_values))
        effect = matrix @ self.estimate.parameters
        # Data on a coarse lattice have regular gaps, which are not masked.
        lattice = max(1 / max(len(np.unique(x)) - 1, 1) for x in observed.T)
        nearest = np.rint((observed - low) / span * (SURFACE_GRID_SIZE - 1)).astype(int)
        at_data = effect[nearest @ [1, SURFACE_GRID_SIZE]]
        if self.frame.smooths[component.term].by is None:
            at_data = np.append(at_data, [-self.min_limit, self.min_limit])
        levels = MaxNLocator(CONTOUR_COUNT).tick_values(at_data.min(), at_data.max())
        distance = KDTree((observed - low) / span).query(unit)[0]
        effect = np.ma.masked_where(distance > max(MAX_DATA_DISTANCE, 0.75 * lattice), effect)

        to_x = self._configure_axis(ax.xaxis, names[0], a)
        to_y = self._configure_axis(ax.yaxis, names[1], b)
        coordinates = to_x(grid[:, 0]), to_y(grid[:, 1]), effect
        mesh = [values.reshape(SURFACE_GRID_SIZE, -1) for values in coordinates]
        limit, colormap = np.abs(levels).max(), colormaps["RdBu_r"]
        under, over = colormap((1 + np.take(levels, [0, -1]) / limit) / 2)
        colormap = colormap.with_extremes(under=under, over=over)
        filled = ax.contourf(*mesh, levels, cmap=colormap, vmin=-limit, vmax=limit, extend="both")
        ax.contour(filled, colors="0.3", linewidths=0.3)
        subset = observed[:: 1 + len(observed) // 1000]
        ax.plot(to_x(subset[:, 0]), to_y(subset[:, 1]), ".", color="0.2", markersize=1.5, alpha=0.4)
        slice_label = f" at the median {', '.join(names[2:])}" if rest else ""
        ax.figure.colorbar(filled, ax=ax, label=canvas.escape_label(component.label + slice_label))

    def _draw_numeric(self, name: str, indices: list[int], ax: Axes) -> None:
        x, grid = self.predictors.get_values(name), self.predictors.build_grid(name)
        new = self.predictors.build_rows(name, grid, {})
        columns = self.encoder.encode(new, random=False).fixed
        centered = columns[:, indices] - self.frame.fixed[:, indices].mean(axis=0)
        table = self._compute_interval(centered @ self.spec.to_coef[indices])
        to_x, observed = self._configure_axis(ax.xaxis, name, x), x[self.rows]
        self._draw_line(ax, to_x(grid), table)
        if self.points:
            effect = np.interp(observed, grid, table["estimate"])
            y = self._compute_partial_residuals(self.rows, effect)
            canvas.draw_points(ax, to_x(observed), y)
        self._decorate_axes(ax, to_x(observed), f"effect of {name}")

    def _draw_factor(self, label: str, indices: np.ndarray, ax: Axes) -> None:
        factor = self.predictors.variables.evaluate_term(label)
        assert isinstance(factor, Factor)
        first_rows = np.unique(factor.codes, return_index=True)[1]
        table = self._compute_interval(
            self.frame.fixed[first_rows][:, indices] @ self.spec.to_coef[indices]
        )
        canvas.draw_estimates(ax, factor.levels, table, f"effect of {label}")

    def _draw_coefficients(self, indices: np.ndarray, ax: Axes) -> None:
        table = self._compute_interval(self.spec.to_coef[indices])
        canvas.draw_estimates(ax, self.model.coef.index[indices], table, "coefficient")
