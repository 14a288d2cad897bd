"""Custom derivative rules: differentiate a solution's equations, not the solver's steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxsmooth.core.numerics.validation import use_standard_promotion

PyTree = Any


def _push_forward(function: Callable[[PyTree], PyTree], inputs: PyTree, tangents: PyTree) -> PyTree:
    """Compute the JVP of `function` at `inputs`, skipping inputs with symbolic zero tangents."""
    leaves, structure = jax.tree.flatten(inputs)
    tangent_leaves = jax.tree.leaves(tangents)
    active = [
        i for i, tangent in enumerate(tangent_leaves) if not isinstance(tangent, SymbolicZero)
    ]

    def evaluate_active(*values: jax.Array) -> PyTree:
        merged = dict(enumerate(leaves)) | dict(zip(active, values, strict=True))
        return function(jax.tree.unflatten(structure, merged.values()))

    return jax.jvp(
        evaluate_active, [leaves[i] for i in active], [tangent_leaves[i] for i in active]
    )[1]


def define_custom_jvp(function: Callable, rule: Callable, static_count: int = 0) -> Callable:
    """Give `function` a `custom_jvp` rule that takes symbolic zeros and persists inside `lax.scan`.

    Reverse mode strips custom rules from a scan's body, which makes second derivatives wrong. It
    does not descend into `jax.checkpoint`, so the rule is attached again inside one. The first
    `static_count` arguments are not arrays.
    """

    def attach_rule(function: Callable) -> Callable:
        custom_function = jax.custom_jvp(function, nondiff_argnums=tuple(range(static_count)))
        custom_function.defjvp(use_standard_promotion()(rule), symbolic_zeros=True)
        return custom_function

    inner = attach_rule(function)

    def call_checkpointed(*arguments: Any) -> Any:
        bound = partial(inner, *arguments[:static_count])
        return jax.checkpoint(bound, prevent_cse=False)(*arguments[static_count:])

    return attach_rule(call_checkpointed)


def attach_reference_jvp(function: Callable, reference: Callable) -> Callable:
    """Give `function` the derivatives of `reference`, which computes the same values."""

    def rule(primals: tuple, tangents: tuple) -> tuple:
        return custom_function(*primals), _push_forward(
            lambda inputs: reference(*inputs), primals, tangents
        )

    custom_function = define_custom_jvp(function, rule)
    return custom_function


def _implicit_root_jvp(
    equations: Callable, solve: Callable, primals: tuple, tangents: tuple
) -> tuple:
    root, inputs = _implicit_root(equations, solve, *primals), primals[1]
    tangent = _push_forward(partial(equations, root), inputs, tangents[1])
    return root, jax.tree.map(lax.neg, solve(root, inputs, tangent))


_implicit_root = define_custom_jvp(
    lambda equations, solve, root, inputs: root, _implicit_root_jvp, static_count=2
)


def attach_implicit_jvp(
    equations: Callable, solve: Callable, root: PyTree, inputs: PyTree
) -> PyTree:
    """Return `root`, differentiable to any order as the solution of `equations(root, inputs) = 0`.

    `solve(root, inputs, b)` is J⁻¹b for the equations' Jacobian J in `root`, and is linear in b.
    Neither function may close over traced values: pass those in `inputs`.
    """
    return _implicit_root(equations, solve, lax.stop_gradient(root), inputs)


def _surrogate_jvp(surrogate: Callable, primals: tuple, tangents: tuple) -> tuple:
    solution, inputs = primals
    tangent = _push_forward(partial(surrogate, lax.stop_gradient(solution)), inputs, tangents[1])
    return _surrogate(surrogate, solution, inputs), tangent


_surrogate = define_custom_jvp(
    lambda surrogate, solution, inputs: solution, _surrogate_jvp, static_count=1
)


def attach_surrogate_jvp(surrogate: Callable, solution: PyTree, inputs: PyTree) -> PyTree:
    """Return `solution` with the derivatives of `surrogate(solution, inputs)` in `inputs`.

    `surrogate` recomputes the solution in differentiable code, and is traced only when a derivative
    is requested. It may not close over traced values.
    """
    return _surrogate(surrogate, lax.stop_gradient(solution), inputs)
