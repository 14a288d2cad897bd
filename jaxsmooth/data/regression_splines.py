"""`bs()` and `ns()`: the unpenalized spline columns of R's package splines.

Their state is saved: `{"sequence": the B-splines' knots, "projection": (B-splines, columns)}`.
"""

from typing import Any

import numpy as np

from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray

CUBIC = 3


def fit_spline(name: str, label: str, x: np.ndarray, options: dict[str, Any]) -> dict[str, Any]:
    """The state of `ns` or `bs`, whose interior knots default to quantiles of `x`."""
    degree, has_intercept = options.get("degree", CUBIC), options.get("intercept", False)
    low, high = options.get("Boundary.knots", (x.min(), x.max()))
    min_df = (1 if name == "ns" else degree) + has_intercept
    if "knots" in options:
        knots = np.sort(np.array(options["knots"], float, ndmin=1))
    else:
        inside, df = x[(x >= low) & (x <= high)], options.get("df", min_df)
        if df < min_df:
            raise ValueError(f"{label} needs df={min_df} or more; got {df}")
        distinct = np.unique(inside)
        if len(distinct) < (min_count := df + (not has_intercept)):
            raise ValueError(
                f"{label} needs {min_count} distinct values between its boundary knots, but has "
                f"only {len(distinct)}. Lower df"
            )
        probabilities = np.linspace(0, 1, df - min_df + 2)[1:-1]
        knots = np.quantile(inside, probabilities)
        if not (np.diff([low, *knots, high]) > 0).all():  # tied values made knots coincide
            knots = np.quantile(distinct, probabilities)
    if not ((low < knots) & (knots < high)).all():
        raise ValueError(
            f"The knots of {label} must lie strictly between the boundary knots {low:g} and "
            f"{high:g}; got {knots.tolist()}"
        )
    sequence = np.concatenate([np.full(degree + 1, low), knots, np.full(degree + 1, high)]) * 1.0
    projection = np.eye(len(knots) + degree + 1)[:, 1 - has_intercept :]
    if name == "ns":
        constraints = _evaluate_bsplines(sequence[[0, -1]], sequence, degree, 2) @ projection
        projection = projection @ np.linalg.qr(constraints.T, mode="complete")[0][:, 2:]
    return {"sequence": sequence, "projection": projection}


def evaluate_spline(name: str, x: AnyArray, state: dict[str, Any]) -> AnyArray:
    """The (n, df) columns. Beyond the boundary knots `ns` is linear, and `bs` is polynomial."""
    sequence, projection = state["sequence"], state["projection"]
    degree = len(sequence) - len(projection) - 1
    if name == "bs":
        return _evaluate_bsplines(x, sequence, degree) @ projection
    xp, ends = get_namespace(x), sequence[[0, -1]]
    # Unlike that of `clip`, this gradient is 1 at the boundary knots, which are data points.
    inside = xp.where(x < ends[0], ends[0], xp.where(x > ends[1], ends[1], x))
    excess = (x - inside)[:, None] * xp.column_stack([x < ends[0], x > ends[1]])
    end_gradients = _evaluate_bsplines(ends, sequence, degree, 1)
    return (_evaluate_bsplines(inside, sequence, degree) + excess @ end_gradients) @ projection


def _evaluate_bsplines(x: AnyArray, sequence: np.ndarray, degree: int, deriv: int = 0) -> AnyArray:
    """The Cox-de Boor recursion. The first and last intervals' polynomials continue outside."""
    xp, column = get_namespace(x), x[:, None]
    interval = degree + xp.sum(column >= sequence[None, degree + 1 : -degree - 1], axis=1)
    values = (interval[:, None] == np.arange(len(sequence) - 1)[None]).astype(float)
    for order in range(1, degree + 1):
        start, end = sequence[None, :-order], sequence[None, order:]
        scaled = values / np.where(end > start, end - start, 1)
        if order > degree - deriv:
            values = order * (scaled[:, :-1] - scaled[:, 1:])
        else:
            values = ((column - start) * scaled)[:, :-1] + ((end - column) * scaled)[:, 1:]
    return values
