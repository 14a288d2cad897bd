"""Hash and measure a function by tracing it, without compiling."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

_MEMORY_ADDRESS = re.compile(r"0x[0-9a-f]+")


class TracedProgram(NamedTuple):
    digest: str  # of operations, shapes and constants; the same in any process and on any device
    max_array_size: int  # the number of elements in its largest array
    equation_count: int
    outputs: Any  # a pytree of shapes and dtypes


def trace_program(function: Callable, *arguments: Any) -> TracedProgram:
    """Trace `function`. The result depends on the shapes and dtypes of `arguments` only."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    digest, largest = hashlib.sha256(str(jax.tree.structure(outputs)).encode()), 1
    equation_count = 0
    for text, size in _serialize_jaxpr(jaxpr):
        digest.update(text.encode())
        largest, equation_count = max(largest, size), equation_count + (size > 0)
    return TracedProgram(digest.hexdigest(), largest, equation_count, outputs)


def hash_array(value: Any) -> str:
    """Hash an array's shape, dtype and values."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _serialize_jaxpr(jaxpr: Any) -> Iterator[tuple[str, int]]:
    """Yield the text and output size of each equation. `str(jaxpr)` omits array constants."""
    for constant in getattr(jaxpr, "consts", ()):
        yield hash_array(constant), 0
    variable_ids: dict[Any, int] = {}

    def describe_atoms(atoms: list) -> list:
        return [
            hash_array(atom.val)
            if isinstance(atom, Literal)
            else (variable_ids.setdefault(atom, len(variable_ids)), atom.aval.str_short())
            for atom in atoms
        ]

    body = getattr(jaxpr, "jaxpr", jaxpr)
    yield str(describe_atoms([*body.constvars, *body.invars])), 0
    for equation in body.eqns:
        size = max(
            (math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars),
            default=0,
        )
        yield (
            f"{equation.primitive.name}{describe_atoms(equation.invars)}{describe_atoms(equation.outvars)}",
            size,
        )
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from _serialize_jaxpr(parameter)
            else:
                yield _MEMORY_ADDRESS.sub("", repr(parameter)), 0
    yield str(describe_atoms(body.outvars)), 0
