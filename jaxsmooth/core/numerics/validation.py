"""Trace-time checks of precision, shapes and option names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def require_x64() -> None:
    """Raise unless x64 is on. Enabling it in a scope would leave the backward pass in float32."""
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise RuntimeError(
            "jaxsmooth.core computes in float64. Add this line at the start of your program: "
            'jax.config.update("jax_enable_x64", True)'
        )


@contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Use NumPy's rank and dtype promotion, regardless of the caller's setting.

    It decorates each public function, and each derivative or batching rule, which JAX traces later.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def as_float(values: ArrayLike) -> Array:
    require_x64()
    return jnp.asarray(values, dtype=jnp.float64)


def as_row_vector(name: str, values: ArrayLike, n: int) -> Array:
    """Convert `values` to a float64 vector, and check that it has `n` entries."""
    array = as_float(values)
    if array.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), one value per row; got {array.shape}")
    return array


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{option}={value!r} is not known; choose from {listed}")
