"""Symmetric linear algebra that is safe under `vmap` and `grad`.

jaxlib 0.10.2 deadlocks when two batched LAPACK calls share a small thread pool. Here a batch on a
CPU reaches LAPACK one matrix at a time, small matrices avoid it, and derivatives are products.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxsmooth.core.numerics.derivatives import define_custom_jvp
from jaxsmooth.core.numerics.validation import use_standard_promotion

UNROLLED_SIZE = 4
MIN_BLOCKED_SIZE, INVERSE_BLOCK_COUNT = 256, 4


def get_batch_axes(batched: list) -> tuple:
    """Convert the `in_batched` flags of a `custom_vmap` rule to `vmap`'s `in_axes`."""
    return tuple(jax.tree.map(lambda flag: 0 if flag else None, batched))


def vmap_sequentially_on_cpu(function: Callable) -> Callable:
    """Make `vmap` of `function` loop over the batch on a CPU, and vectorize on other platforms.

    The result is not differentiable, and `function` may not close over batched values.
    """
    batchable = custom_vmap(function)

    @batchable.def_vmap
    @use_standard_promotion()
    def apply_to_batch(size: int, batched: list, *arguments: Any) -> tuple:
        vectorized = jax.vmap(function, get_batch_axes(batched))
        leaves, structure = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(batched)

        def apply_to_element(i: Array) -> Any:
            element_leaves = [
                leaf[i] if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)
            ]
            return batchable(*jax.tree.unflatten(structure, element_leaves))

        def apply_in_turn() -> Any:
            return lax.map(apply_to_element, jnp.arange(size))

        if jax.default_backend() == "cpu":  # no accelerator is present, so one trace suffices
            results = apply_in_turn()
        else:
            results = lax.platform_dependent(
                cpu=apply_in_turn, default=lambda: vectorized(*arguments)
            )
        return results, jax.tree.map(lambda _: True, results)

    return batchable


@vmap_sequentially_on_cpu
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and their eigenvectors. Not differentiable."""
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False, sort_eigenvalues=True)
    return values, vectors


def crossprod(left: Array, right: Array) -> Array:
    """Compute left'right. XLA's CPU product is up to five times slower with a fused transpose."""
    return lax.optimization_barrier(left.T) @ right


@jax.custom_jvp
def compute_log_and_reciprocal(pivots: Array) -> tuple[Array, Array]:
    """Compute log x and 1/x. Their derivatives of every order need no further division."""
    return jnp.log(pivots), 1 / pivots


@compute_log_and_reciprocal.defjvp
def _log_and_reciprocal_jvp(primals: tuple, tangents: tuple) -> tuple:
    logs, inverse = compute_log_and_reciprocal(*primals)
    relative = tangents[0] * inverse
    return (logs, inverse), (relative, -relative * inverse)


class CholeskySolution(NamedTuple):
    """The quantities derived from one Cholesky factorization of A and a right-hand side b."""

    logdet: Array
    quadratic_form: Array  # b'A⁻¹b
    solution: Array  # A⁻¹b
    inverse: Array
    inverse_diagonal: Array


def _solve_cholesky(matrix: Array, diagonal: Array, rhs: Array) -> CholeskySolution:
    """Factorize A = matrix + diag(diagonal). Every result is NaN unless A is positive definite.

    `diagonal` is a separate argument so that second derivatives in it cost O(p²), not O(p³).
    """
    if len(matrix) >= MIN_BLOCKED_SIZE:
        return _solve_by_blocks(matrix + jnp.diag(diagonal), rhs)
    logdet, inverse_root, whitened = _factorize(matrix + jnp.diag(diagonal), rhs)
    # This product is several times faster than XLA's column sum.
    inverse_diagonal = jnp.ones(len(inverse_root)) @ inverse_root**2
    return CholeskySolution(
        logdet,
        whitened @ whitened,
        whitened @ inverse_root,
        crossprod(inverse_root, inverse_root),
        inverse_diagonal,
    )


@vmap_sequentially_on_cpu
def _solve_by_blocks(matrix: Array, rhs: Array) -> CholeskySolution:
    """A trailing block of A⁻¹ depends only on that block of L, which saves most of the work."""
    # The transpose of the symmetric `matrix` has LAPACK's layout, so it needs no transposing copy.
    size, lower = (
        len(matrix),
        lax.linalg.cholesky(lax.optimization_barrier(matrix).T, symmetrize_input=False),
    )
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    inverse, width = jnp.zeros_like(matrix), -(-size // INVERSE_BLOCK_COUNT)
    for start in range(0, size, width):
        trailing, columns = lower[start:, start:], slice(start, start + width)
        identity = jnp.eye(len(trailing), min(width, len(trailing)))
        block = solve(trailing, solve(trailing, identity), transpose_a=True)
        inverse = inverse.at[start:, columns].set(block).at[columns, start:].set(block.T)
    whitened, logdet = solve(lower, rhs), 2 * jnp.sum(jnp.log(jnp.diag(lower)))
    solution = solve(lower, whitened, transpose_a=True)
    return CholeskySolution(logdet, whitened @ whitened, solution, inverse, jnp.diag(inverse))


def _solve_cholesky_jvp(
    primals: tuple, tangents: tuple
) -> tuple[CholeskySolution, CholeskySolution]:
    result = solve_cholesky(*primals)
    inverse, x = result.inverse, result.solution
    d_matrix, d_diagonal, d_rhs = tangents
    contributions = []
    if not isinstance(d_matrix, SymbolicZero):
        d_inverse, d_product = -inverse @ d_matrix @ inverse, d_matrix @ x
        trace = jnp.sum(inverse * d_matrix)
        contributions.append(
            (trace, -x @ d_product, -inverse @ d_product, d_inverse, jnp.diag(d_inverse))
        )
    if not isinstance(d_diagonal, SymbolicZero):
        d_inverse, d_product = -(inverse * d_diagonal) @ inverse, d_diagonal * x
        trace = result.inverse_diagonal @ d_diagonal
        contributions.append(
            (trace, -x @ d_product, -inverse @ d_product, d_inverse, -(inverse**2) @ d_diagonal)
        )
    if not isinstance(d_rhs, SymbolicZero):
        zeros = jax.tree.map(jnp.zeros_like, result)
        contributions.append(zeros._replace(quadratic_form=2 * x @ d_rhs, solution=inverse @ d_rhs))
    return result, CholeskySolution(
        *(sum(terms[1:], terms[0]) for terms in zip(*contributions, strict=True))
    )


# `jit` caches the trace and its derivatives, which a fit would otherwise repeat many times.
solve_cholesky = jax.jit(define_custom_jvp(_solve_cholesky, _solve_cholesky_jvp))


def invert(matrix: Array) -> CholeskySolution:
    """Compute the inverse and the log-determinant of a positive definite matrix."""
    zeros = jnp.zeros(len(matrix))
    return solve_cholesky(matrix, zeros, zeros)


def compute_inverse_root(matrix: Array) -> tuple[Array, Array]:
    """Compute log|A| and L⁻¹, where A = LL'. Not differentiable, unlike `solve_cholesky`."""
    return _factorize(matrix, jnp.zeros(len(matrix)))[:2]


def compute_schur_term(matrix: Array, rhs: Array) -> tuple[Array, Array]:
    """Compute log|A| and B'A⁻¹B, for A = `matrix` and B = `rhs`. Not differentiable."""
    logdet, _, whitened = _factorize_with_lapack(matrix, rhs)
    return logdet, crossprod(whitened, whitened)


def _factorize(matrix: Array, rhs: Array) -> tuple[Array, Array, Array]:
    """Compute log|A|, L⁻¹ and L⁻¹b. L⁻¹b is a separate solve, so XLA can drop an unused L⁻¹."""
    if 0 < len(matrix) <= UNROLLED_SIZE:
        return _factorize_unrolled(matrix, rhs)
    return _factorize_with_lapack(matrix, rhs)


@vmap_sequentially_on_cpu
def _factorize_with_lapack(matrix: Array, rhs: Array) -> tuple[Array, Array, Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    solve_lower = partial(lax.linalg.triangular_solve, lower, left_side=True, lower=True)
    logdet = 2 * jnp.sum(jnp.log(jnp.diag(lower)))
    return logdet, solve_lower(jnp.eye(len(lower))), solve_lower(rhs)


def _factorize_unrolled(matrix: Array, rhs: Array) -> tuple[Array, Array, Array]:
    size = len(matrix)
    augmented = jnp.concatenate([matrix, jnp.eye(size), rhs[:, None]], axis=1)
    logdet, rows = jnp.zeros(()), []
    for j in range(size):
        row = augmented[j] / jnp.sqrt(augmented[j, j])
        logdet += jnp.log(augmented[j, j])
        augmented -= row[:size, None] * row
        rows.append(row[size:])
    solved = jnp.stack(rows)
    return logdet, solved[:, :-1], solved[:, -1]


def _general_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = invert_general(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


invert_general = define_custom_jvp(vmap_sequentially_on_cpu(jnp.linalg.inv), _general_inverse_jvp)


def invert_small(matrix: Array, pivot_tolerance: ArrayLike = 0.0) -> Array:
    """Invert a small matrix, symmetric or not, by Gauss–Jordan elimination without pivoting.

    If a pivot's magnitude is at most `pivot_tolerance`, its row and column of the result are 0.
    """
    size = len(matrix)
    indices = jnp.arange(size)

    def eliminate_column(j: Array, system: Array) -> Array:
        pivot = system[j, j]
        is_nonzero = jnp.abs(pivot) > pivot_tolerance
        row = jnp.where(is_nonzero, system[j] / jnp.where(is_nonzero, pivot, 1), 0)
        return jnp.where((indices == j)[:, None], row, system - system[:, j, None] * row)

    system = jnp.concatenate([matrix, jnp.eye(size)], axis=1)
    return lax.fori_loop(0, size, eliminate_column, system, unroll=size <= 2)[:, size:]
