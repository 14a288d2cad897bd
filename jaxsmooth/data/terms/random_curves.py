"""The columns of `s(t, id, bs="fs")`, whose basis is learned from the training data.

The unpenalized functions come first: they are orthonormal over the data, and as in mgcv the first
is the projection of the first basis function. The penalized ones are orthogonal to those, and their
penalty is a multiple of the identity. Their mean squares sum to 1, so every standard deviation has
the linear predictor's unit.
"""

from typing import Any

import numpy as np

from jaxsmooth.core.bases.registry import get_basis_class, load_basis
from jaxsmooth.core.design.blocks import multiply_block
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.data.terms.parametric import ParametricDesign
from jaxsmooth.data.variables import Variables
from jaxsmooth.formula.parser import SmoothTerm

DEFAULT_K, MAX_K = 10, 100
PENALIZED_NAME = "curve"


def build_curve_design(curve: SmoothTerm, variables: Variables) -> ParametricDesign:
    """The columns of one level's curve. The first call adds its basis to `variables.state`."""
    (variable,) = curve.variables
    x, states = variables.evaluate_numeric(variable), variables.state.transforms
    if curve.label not in states:
        states[curve.label] = _fit_curve_state(curve, x)
    matrix = evaluate_curve_columns(states[curve.label], x)
    nullity = get_curve_nullity(curve, states)
    names = [f"null[{j + 1}]" for j in range(nullity)]
    names += [f"{PENALIZED_NAME}[{j + 1}]" for j in range(matrix.shape[1] - nullity)]
    return ParametricDesign(matrix, names, {})


def evaluate_curve_columns(state: dict[str, Any], x: AnyArray) -> AnyArray:
    """The columns (len(x), k) of the curve whose entry of `EncoderState.transforms` is `state`."""
    basis = load_basis(state["basis"])
    local = basis.local_coefficients.reshape(-1, basis.size) @ state["coefficients"]
    return multiply_block(basis.build_block(x), get_namespace(x).asarray(local))


def get_curve_nullity(curve: SmoothTerm, states: dict[str, Any]) -> int:
    """The number of leading columns that the basis's penalty leaves unpenalized."""
    return load_basis(states[curve.label]["basis"]).nullity


def _fit_curve_state(curve: SmoothTerm, x: np.ndarray) -> dict[str, Any]:
    basis_class, options = get_basis_class(curve.bs[0]), curve.get_basis_options(0)
    if (size := basis_class.get_requested_size(options)) > MAX_K:
        raise ValueError(
            f"{curve.label} has k={size:,} columns for each level; the limit is {MAX_K}"
        )
    if size == 0:
        options = options._replace(k=max(min(DEFAULT_K, len(np.unique(x))), 3))
    basis = basis_class.from_data(options, x, DEFAULT_K)
    if len(basis.penalty_roots) != 1:
        raise ValueError(f'{curve.label}: bs="fs" needs a basis with one penalty, such as xt="cr"')
    columns = np.linalg.qr(basis.evaluate(x), mode="r") / np.sqrt(len(x))

    orthonormal, upper = np.linalg.qr(columns @ basis.null_space)
    null = basis.null_space @ np.linalg.inv(upper)
    # The inverse of the penalty's root on the interior coefficients has the identity as penalty.
    root = np.linalg.qr(basis.penalty_roots[0][:, basis.interior], mode="r")
    penalized = np.eye(basis.size)[:, basis.interior] @ np.linalg.inv(root)
    penalized -= null @ (orthonormal.T @ columns @ penalized)
    _, singular_values, rotation = np.linalg.svd(columns @ penalized)
    penalized = penalized @ rotation.T / np.linalg.norm(singular_values)
    projection = orthonormal.T @ columns @ np.linalg.inv(basis.coefficient_map)[:, :1]
    coefficients = np.hstack([null @ np.linalg.qr(projection, mode="complete")[0], penalized])
    return {"basis": basis.to_state(), "coefficients": coefficients}
