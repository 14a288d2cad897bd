"""The panel of a term `s(t, id, bs="fs")`: each level's deviation from the population's curve."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from jaxsmooth.data.terms.random_curves import evaluate_curve_columns
from jaxsmooth.plot import canvas
from jaxsmooth.plot.predictors import GRID_SIZE, Predictors
from jaxsmooth.plot.protocols import FormulaResult

MAX_CURVES = 200


def build_curve_panels(fit: FormulaResult) -> dict[str, canvas.Panel]:
    """A panel for each such term, by label."""
    terms = enumerate(fit._fitted_model.encoder.formula.randoms)
    return {term.label: partial(_draw_curves, fit, i) for i, term in terms if term.curve}


def _draw_curves(fit: FormulaResult, index: int, ax: Axes) -> None:
    model, predictors = fit._fitted_model, Predictors(fit._fitted_model)
    term, codes = model.encoder.formula.randoms[index], model.frame.randoms[index].codes
    ((variable,),) = term.terms
    x, effects = predictors.variables.evaluate_numeric(variable), fit.blup(term.label).to_numpy()
    to_x = canvas.configure_axis(ax.xaxis, variable, predictors.time_dtypes.get(variable), x)
    levels = np.unique(codes)
    for level in levels[:: -(-len(levels) // MAX_CURVES)]:
        grid = np.linspace(x[codes == level].min(), x[codes == level].max(), GRID_SIZE)
        columns = evaluate_curve_columns(model.encoder.state.transforms[term.label], grid)
        ax.plot(to_x(grid), columns @ effects[level], color="C0", linewidth=0.8, alpha=0.6)
    canvas.draw_reference_line(ax)
    ax.set_ylabel(canvas.escape_label(term.label))
