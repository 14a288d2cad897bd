"""Counter-based random numbers, so that no draw depends on chunks, padding or devices.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), whose j-th word is a hash of j. On a CPU
it compiles and runs several times faster than `jax.random`, and no JAX setting changes it.
"""

from __future__ import annotations

from math import factorial
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.core.numerics.validation import require_x64

_HALF_WORD_BITS = np.uint64(32)
_LOW_HALF_MASK = np.uint64(0xFFFFFFFF)
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_TAYLOR_COEFFICIENTS = np.array([1 / factorial(power) for power in range(21, -1, -1)])


def make_key_data(seed: int) -> np.ndarray:
    """Return the raw data of `jax.random.key(seed)`, without compiling anything."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be an integer from 0 to 2**63 - 1; got {seed!r}")
    return np.array(divmod(int(seed), 2**32), np.uint32)


def replicate_key(key: ArrayLike, index: ArrayLike) -> Array:
    """Derive the key of one replicate, independently of chunks and devices.

    Args:
        key: A `jax.random` key, or its raw data.
        index: The replicate's index, an integer scalar.

    Returns:
        A scalar `jax.random` key.
    """
    word = generate_bits(key, index)
    halves = jnp.stack([word >> _HALF_WORD_BITS, word & _LOW_HALF_MASK]).astype(jnp.uint32)
    return jax.random.wrap_key_data(halves, impl="threefry2x32")


def generate_bits(key: ArrayLike, positions: ArrayLike) -> Array:
    """Generate the 64-bit word at each of `positions` in the key's stream."""
    require_x64()
    key_data = jnp.asarray(key)
    if jnp.issubdtype(key_data.dtype, jax.dtypes.prng_key):
        key_data = jax.random.key_data(key_data)
    key_data = key_data.astype(jnp.uint64)
    state = _mix_bits(key_data[0] << _HALF_WORD_BITS | key_data[1])
    for half in key_data[2:]:
        state = _mix_bits(state + _GOLDEN_GAMMA + half)
    return _mix_bits(state + (jnp.asarray(positions).astype(jnp.uint64) + 1) * _GOLDEN_GAMMA)


def generate_uniform(key: ArrayLike, positions: ArrayLike) -> Array:
    """Generate a uniform variate in the open interval (0, 1) at each of `positions`."""
    mantissa = (generate_bits(key, positions) >> np.uint64(12)).astype(jnp.int64)
    return (mantissa.astype(float) + 0.5) * 2.0**-52


def generate_normal(key: ArrayLike, count: int) -> Array:
    """Generate `count` standard normal variates by the Box–Muller transform."""
    pair_indices = jnp.arange(-(-count // 2))
    radius = jnp.sqrt(-2 * jnp.log(generate_uniform(key, 2 * pair_indices)))
    half_angle = jnp.pi * (generate_uniform(key, 2 * pair_indices + 1) - 0.5)
    # Taylor series vectorize, whereas XLA would call the C library for each sine.
    cos = jnp.polyval(_TAYLOR_COEFFICIENTS[1::2], -(half_angle**2))
    sin = half_angle * jnp.polyval(_TAYLOR_COEFFICIENTS[::2], -(half_angle**2))
    return jnp.concatenate([radius * (sin**2 - cos**2), radius * -2 * sin * cos])[:count]


def generate_integers(key: ArrayLike, positions: ArrayLike, bound: ArrayLike) -> Array:
    """Generate integers in [0, `bound`) as ⌊word·bound/2⁶⁴⌋, uniform to within bound/2⁶⁴."""
    word, factor = generate_bits(key, positions), jnp.asarray(bound).astype(jnp.uint64)
    product = (word >> _HALF_WORD_BITS) * factor + (
        (word & _LOW_HALF_MASK) * factor >> _HALF_WORD_BITS
    )
    return (product >> _HALF_WORD_BITS).astype(jnp.int32)


def _mix_bits(state: Array) -> Array:
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
