"""Transforms whose parameters are estimated from the training data.

Their state is saved. It is `{"center": float, "scale": float}` for `center` and `scale`,
`{"shifts": (degree,), "squared_norms": (degree + 1,)}` for `poly`, and `{}` for a raw `poly`.
`regression_splines` describes that of `ns` and `bs`.
"""

from typing import Any

import numpy as np

from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.data.regression_splines import evaluate_spline, fit_spline
from jaxsmooth.formula.expressions import SPLINES

State = dict[str, Any]


def fit_transform_state(
    name: str, values: np.ndarray, options: dict[str, Any], label: str = "A spline"
) -> State:
    """The state of the transform `name`, estimated from `values`. Errors refer to `label`."""
    if name in SPLINES:
        return fit_spline(name, label, values, options)
    if name == "poly":
        return {} if options.get("raw") else fit_polynomials(values, options.get("degree", 1))
    center, scale = options.get("center", True), options.get("scale", name == "scale")
    if isinstance(center, bool):
        center = values.mean() if center else 0.0
    if isinstance(scale, bool):
        degrees_of_freedom = len(values) - options.get("ddof", 1)
        scale = np.sqrt(np.sum((values - center) ** 2) / degrees_of_freedom) if scale else 1.0
    return {"center": float(center), "scale": float(scale)}


def apply_transform(
    name: str, values: np.ndarray, options: dict[str, Any], state: State
) -> np.ndarray:
    """The transformed `values`: (n,), or (n, columns) for `poly`, `ns` and `bs`."""
    if name in SPLINES:
        return evaluate_spline(name, values, state)
    if name != "poly":
        return (values - state["center"]) / state["scale"]
    if options.get("raw"):
        powers = [values**power for power in range(1, options.get("degree", 1) + 1)]
        return get_namespace(values).column_stack(powers)
    return evaluate_polynomials(values, state)


def fit_polynomials(x: np.ndarray, degree: int) -> State:
    """The three-term recurrence coefficients of the monic polynomials orthogonal over `x`."""
    state = {"shifts": np.empty(degree), "squared_norms": np.full(degree + 1, float(len(x)))}
    polynomials = [np.ones(len(x))]
    for k in range(degree):
        state["shifts"][k] = np.sum(x * polynomials[k] ** 2) / state["squared_norms"][k]
        polynomials.append(_compute_next_polynomial(x, polynomials, state))
        state["squared_norms"][k + 1] = np.sum(polynomials[-1] ** 2)
    return state


def evaluate_polynomials(x: np.ndarray, state: State) -> np.ndarray:
    """The polynomials of degree 1 and above at `x`, with unit norm over the training data."""
    polynomials = [np.ones(len(x))]
    for _ in state["shifts"]:
        polynomials.append(_compute_next_polynomial(x, polynomials, state))
    return get_namespace(x).column_stack(polynomials[1:]) / np.sqrt(state["squared_norms"][1:])


def _compute_next_polynomial(x: np.ndarray, lower: list[np.ndarray], state: State) -> np.ndarray:
    k, squared_norms = len(lower) - 1, state["squared_norms"]
    leading = (x - state["shifts"][k]) * lower[k]
    return leading - squared_norms[k] / squared_norms[k - 1] * lower[k - 1] if k else leading
