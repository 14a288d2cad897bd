"""The fitted error standard deviation against one predictor."""

import numpy as np
from matplotlib.axes import Axes

from jaxsmooth.analysis.dispersion import predict_sigma
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.plot import canvas
from jaxsmooth.plot.protocols import FormulaResult


def sigma(model: FormulaResult, x: str | None = None, *, ax: canvas.AxesLike = None) -> Axes:
    """Plot each row's fitted σ, and the magnitude of its residual at unit weight.

    Args:
        model: A fit with additive errors.
        x: A column of either formula. The default is the first of the formula for log σ.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    estimate = model._estimate
    encoder, frame = estimate.builder.encoder, estimate.builder.table
    names = list(
        dict.fromkeys([*encoder.dispersion_columns, *encoder.formula.get_predictor_columns()])
    )
    if not names:
        raise ValueError("This model has no predictor to plot σ against")
    x = names[0] if x is None else x
    check_choice("x", x, names)
    column, fitted = frame.columns.series[x], predict_sigma(estimate, None)
    is_ordered = column.dtype.kind in "iufM"
    values = np.asarray(column if is_ordered else column.astype(str).map(canvas.escape_label))
    magnitudes = np.abs(frame.y - estimate.mean) * (
        1 if frame.weights is None else frame.weights**0.5
    )
    rows = canvas.subsample_rows(magnitudes)
    rows = np.arange(frame.n)[rows][np.argsort(values[rows], kind="stable")]
    is_curve = is_ordered and set(encoder.dispersion_columns or names) == {x}

    def draw_panel(ax: Axes) -> None:
        canvas.draw_points(ax, values[rows], magnitudes[rows], frame.n, canvas.GRAY)
        ax.plot(values[rows], fitted[rows], "-" if is_curve else "_", linewidth=1.8, zorder=3)
        ax.set(xlabel=canvas.escape_label(x), ylabel="σ and |residual|")

    return canvas.draw_panels([draw_panel], ax)
