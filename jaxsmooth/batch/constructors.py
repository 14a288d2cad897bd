"""Build schemes from arrays. Numbers may be traced; cluster and stratum labels must be concrete.

NumPy input stays in NumPy, so that building a scheme compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsmooth.batch import schemes
from jaxsmooth.batch.schemes import Values
from jaxsmooth.core.numerics.validation import check_choice

_SQRT_5 = 5**0.5
# The lower value, the higher value and the probability of the lower: mean 0 and variance 1.
_MULTIPLIERS = {
    "rademacher": (-1.0, 1.0, 0.5),
    "mammen": ((1 - _SQRT_5) / 2, (1 + _SQRT_5) / 2, (_SQRT_5 + 1) / (2 * _SQRT_5)),
}


def pairs(y: Values) -> schemes.Pairs:
    """Resample n rows with replacement: the counts are Multinomial(n; 1/n, …, 1/n).

    Args:
        y: The response, (n,).

    Returns:
        A scheme that resamples the counts and leaves y fixed.
    """
    y = _as_vector("y", y)
    return schemes.Pairs(y, np.int64(len(y)))


def bayesian(y: Values) -> schemes.Bayesian:
    """Rubin's Bayesian bootstrap: the counts are n times a Dirichlet(1, …, 1) draw.

    Args:
        y: The response, (n,).

    Returns:
        A scheme that resamples the counts and leaves y fixed.
    """
    y = _as_vector("y", y)
    return schemes.Bayesian(y, np.ones(len(y)))


def cluster(y: Values, labels: Values) -> schemes.Cluster:
    """Resample G of the G clusters with replacement.

    Args:
        y: The response, (n,).
        labels: The cluster of each row, (n,). Concrete, with at least two levels.

    Returns:
        A scheme that resamples the counts and leaves y fixed.
    """
    y = _as_vector("y", y)
    codes = _encode_clusters(labels, len(y))
    return schemes.Cluster(y, np.ones(len(y)), codes, np.int64(codes.max() + 1))


def stratified(y: Values, labels: Values) -> schemes.Stratified:
    """Resample rows with replacement within each stratum, preserving its size.

    Args:
        y: The response, (n,).
        labels: The stratum of each row, (n,). Concrete.

    Returns:
        A scheme that resamples the counts and leaves y fixed.
    """
    y = _as_vector("y", y)
    codes = _encode_labels("strata", labels, len(y))
    sizes = np.bincount(codes)
    if sizes.max() == 1:
        raise ValueError("every stratum has one row, so every sample would equal the data")
    offsets = np.cumsum(sizes) - sizes
    return schemes.Stratified(y, np.argsort(codes, kind="stable"), offsets[codes], sizes[codes])


def block(y: Values, length: int) -> schemes.Block:
    """The moving block bootstrap: concatenate blocks of consecutive rows, and truncate to n.

    Args:
        y: The response in time order, (n,).
        length: The number of rows per block, from 1 to n − 1.

    Returns:
        A scheme that resamples the counts and leaves y fixed.
    """
    y = _as_vector("y", y)
    if not isinstance(length, Integral) or not 1 <= length < len(y):
        raise ValueError(f"block_length must be an integer from 1 to {len(y) - 1}; got {length!r}")
    return schemes.Block(y, np.int64(len(y)), np.int64(length))


def residual(
    y: Values, fitted: Values, leverage: Values = 0.0, weights: Values = None, centre: bool = True
) -> schemes.Residual:
    """y*ᵢ = fittedᵢ + e*/√wᵢ, with e* drawn from eⱼ = √wⱼ·(yⱼ − fittedⱼ)/√(1 − leverageⱼ).

    Args:
        y: The response, (n,).
        fitted: The fitted values, (n,).
        leverage: The diagonal of the hat matrix, (n,) or a scalar.
        weights: The precision weights w, (n,). Defaults to 1.
        centre: Whether to subtract the mean of e, which suits least squares but not a robust fit.

    Returns:
        A scheme that resamples y, with all counts 1.
    """
    fitted, corrected = _compute_corrected_residuals(y, fitted, leverage)
    ones = np.ones(len(fitted))
    row_scale = ones if weights is None else _as_vector("weights", weights, len(fitted)) ** -0.5
    residuals = corrected / row_scale
    residuals = residuals - residuals.mean() if centre else residuals
    return schemes.Residual(fitted, ones, residuals, row_scale, np.int64(len(fitted)))


def wild(
    y: Values,
    fitted: Values,
    leverage: Values = 0.0,
    multiplier: str = "rademacher",
    cluster: Values = None,
) -> schemes.Wild:
    """y*ᵢ = fittedᵢ + vᵢ·(yᵢ − fittedᵢ)/√(1 − leverageᵢ), where v has mean 0 and variance 1.

    Args:
        y: The response, (n,).
        fitted: The fitted values, (n,).
        leverage: The diagonal of the hat matrix, (n,) or a scalar.
        multiplier: The distribution of v: "rademacher" (±1), or "mammen", a two-point distribution
            that also preserves skewness.
        cluster: Concrete labels, (n,). The rows of a cluster share one v. Defaults to one per row.

    Returns:
        A scheme that resamples y, with all counts 1.
    """
    check_choice("multiplier", multiplier, _MULTIPLIERS)
    low, high, low_probability = _MULTIPLIERS[multiplier]
    fitted, corrected = _compute_corrected_residuals(y, fitted, leverage)
    n = len(fitted)
    codes = np.arange(n) if cluster is None else _encode_clusters(cluster, n)
    return schemes.Wild(
        fitted + low * corrected,
        fitted + high * corrected,
        np.float64(low_probability),
        np.ones(n),
        codes,
    )


def parametric(simulate: Callable[[jax.Array], jax.Array], n: int) -> schemes.Parametric:
    """The parametric bootstrap: y* = simulate(key).

    Args:
        simulate: A pure function from a `jax.random` key to a response, (n,). The arrays bound in a
            `jax.tree_util.Partial` are passed as arguments, not compiled in as constants.
        n: The number of rows.

    Returns:
        A scheme that resamples y, with all counts 1.
    """
    # Wrapping a Partial again would turn its arrays into constants of the program.
    pytree = simulate if isinstance(simulate, Partial) else Partial(simulate)
    return schemes.Parametric(pytree, np.ones(n))


def _compute_corrected_residuals(
    y: Values, fitted: Values, leverage: Values
) -> tuple[Values, Values]:
    y = _as_vector("y", y)
    fitted = _as_vector("fitted", fitted, len(y))
    variance_factor = _as_vector("leverage", 1 - _as_float(leverage) * np.ones(len(y)), len(y))
    # A row of leverage 1 is fitted exactly; its residual is rounding error and must stay small.
    return fitted, (y - fitted) * variance_factor.clip(1e-8) ** -0.5


def _as_float(values: Values) -> Values:
    array_module: Any = jnp if isinstance(values, jax.Array) else np
    return array_module.asarray(values, dtype=float)


def _as_vector(name: str, values: Values, n: int | None = None) -> Values:
    array = _as_float(values)
    if array.ndim != 1 or len(array) == 0 or n not in (None, len(array)):
        raise ValueError(
            f"{name} must have shape ({n or 'n'},), one value per row; got {array.shape}"
        )
    return array


def _encode_labels(name: str, labels: Values, n: int) -> np.ndarray:
    if np.shape(labels) != (n,):
        raise ValueError(
            f"{name} must have shape ({n},), one label per row; got {np.shape(labels)}"
        )
    return np.unique(np.asarray(labels), return_inverse=True)[1]


def _encode_clusters(labels: Values, n: int) -> np.ndarray:
    codes = _encode_labels("cluster", labels, n)
    if codes.max() == 0:
        raise ValueError("cluster has one level, and resampling clusters needs at least two")
    return codes
