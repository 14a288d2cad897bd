"""Operations that run in NumPy on NumPy arrays, and so compile nothing, and else in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.numerics import linalg
from jaxsmooth.core.numerics.derivatives import PyTree, define_custom_jvp
from jaxsmooth.core.numerics.pytrees import AnyArray

MIN_EIGENVALUE_GAP = 1e-9  # relative; the eigenvectors of closer eigenvalues do not mix


def get_namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf of `trees` is a JAX array, and else NumPy."""
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(trees)) else np


def map_leading_axis(function: Callable[[PyTree], PyTree], stacked: PyTree) -> PyTree:
    """`jax.vmap(function)(stacked)`, as a loop if `stacked` holds NumPy arrays."""
    if get_namespace(stacked) is jnp:
        return jax.vmap(function)(stacked)
    leaves, structure = jax.tree.flatten(stacked)
    members = (jax.tree.unflatten(structure, items) for items in zip(*leaves, strict=True))
    results = map(function, members)
    return jax.tree.map(lambda *values: np.stack(values), *results)


def decompose_symmetric(matrix: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Ascending eigenvalues and their eigenvectors, with a finite derivative at ties."""
    xp = get_namespace(matrix)
    if len(matrix) <= 1:
        return xp.diagonal(matrix), xp.eye(len(matrix))
    return np.linalg.eigh(matrix) if xp is np else _eigh(matrix)


def compute_whitening_matrix(covariance: AnyArray) -> AnyArray:
    """A matrix W with W·covariance·W' = I. `covariance` may be singular to rounding error."""
    if get_namespace(covariance) is jnp:
        return _compute_inverse_root(covariance)
    deviations = np.sqrt(np.diag(covariance))
    correlation = covariance / deviations / deviations[:, None]
    try:
        lower = np.linalg.cholesky(correlation)
    except np.linalg.LinAlgError:
        lower = np.linalg.cholesky(_add_jitter(correlation))
    return np.linalg.inv(lower) / deviations


def _add_jitter(matrix: AnyArray) -> AnyArray:
    """It exceeds the rounding error, so it costs digits where the plain factorization succeeds."""
    return matrix * (1 + 1e-15 * len(matrix) * np.eye(len(matrix)))


def _invert_cholesky(matrix: Array) -> Array:
    logdet, root = linalg.compute_inverse_root(matrix)
    return jnp.where(
        jnp.isfinite(logdet), root, linalg.compute_inverse_root(_add_jitter(matrix))[1]
    )


def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    values, vectors = _eigh(*primals)
    rotated, gaps = vectors.T @ tangents[0] @ vectors, values - values[:, None]
    is_distinct = jnp.abs(gaps) > MIN_EIGENVALUE_GAP * jnp.abs(values + values[:, None]) + 1e-100
    rotation = rotated * (is_distinct / jnp.where(is_distinct, gaps, 1))
    return (values, vectors), (jnp.diagonal(rotated), vectors @ rotation)


def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple:
    """The derivative of one valid W, which is not the triangular one."""
    root = _compute_inverse_root(*primals)
    return root, -root @ tangents[0] @ root.T @ root / 2


_eigh = define_custom_jvp(lambda matrix: linalg.eigh(matrix), _eigh_jvp)
_compute_inverse_root = define_custom_jvp(_invert_cholesky, _inverse_root_jvp)
