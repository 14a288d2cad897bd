"""Compiled functions in float64, with NumPy inputs and outputs."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jaxsmooth.runtime.effort import is_repeated
from jaxsmooth.runtime.programs import flatten_call, get_program
from jaxsmooth.runtime.settings import get_local_device, use_jax_settings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_FAST_COMPILE_ROWS = 16_384  # up to this row count, one call takes less time than optimizing it


def compile_function(
    function: Callable[Arguments, Result], max_fast_compile_rows: int = MAX_FAST_COMPILE_ROWS
) -> Callable[Arguments, Result]:
    """Wrap `function` so that it runs as a cached program, in float64, and returns NumPy arrays.

    A call whose longest array has at most `max_fast_compile_rows` rows uses `FAST_COMPILE_OPTIONS`,
    until it `is_repeated`.
    """

    @wraps(function)
    def call_compiled(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with use_jax_settings(), jax.default_device(device := get_local_device()):
            signature, leaves = flatten_call(function, arguments, keywords)
            row_count = max((shape[0] for shape, _, _ in signature.leaf_types if shape), default=1)
            is_optimized = row_count > max_fast_compile_rows or is_repeated(signature, row_count)
            program = get_program(signature, leaves, is_optimized, device)
            return jax.tree.map(np.asarray, program(leaves))

    return call_compiled
