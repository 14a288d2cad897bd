"""The criterion's terms to second order, for Newton's method on a wide dense system.

Automatic differentiation spends three (d, d) matrix products on each parameter, for the Hessian's
term tr(A⁻¹·dA·A⁻¹·dA). Here that term costs O(d²): it is exact for parameters that change only the
diagonal, and is otherwise estimated from a few probe vectors. The average information uses one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.factorizations.base import (
    CriterionFactorization,
    CriterionTerms,
    compute_fixed_effect_logdet,
)
from jaxsmooth.core.factorizations.dense import DenseFactorization, ReducedSystem
from jaxsmooth.core.model.cross_products import compute_residual_sum
from jaxsmooth.core.numerics.linalg import invert, solve_cholesky

PROBE_COUNT = 32


class _Expansion(NamedTuple):
    """The first axis of each array is over the fields of `CriterionTerms`."""

    value: Array
    gradient: Array
    hessian: Array


class ExpandedFactorization(CriterionFactorization):
    """`summarize` has exact first and approximate second derivatives in the parameters only."""

    def __init__(self, factor: DenseFactorization) -> None:
        self.factor, self.model = factor, factor.model

    def summarize(self, params: Array, ml: bool = False) -> CriterionTerms:
        center = lax.stop_gradient(params)
        value, gradient, hessian = _expand_terms(self.factor, center, ml)
        step = params - center
        return CriterionTerms(*(value + (gradient + hessian @ step / 2) @ step))


def _expand_terms(factor: DenseFactorization, params: Array, ml: bool) -> _Expansion:
    system = factor.reduce(params)
    solved = solve_cholesky(system.matrix, system.diagonal, system.vector)
    logdet, solution = system.logdet + solved.logdet - system.penalty_logdet, solved.solution
    inverse = solved.inverse  # of the directions that the log-determinant covers
    if ml:
        functionals = factor.model.fixed_effect_functionals[: len(solution)]
        product = inverse @ functionals
        covariance = functionals.T @ product
        logdet += compute_fixed_effect_logdet(factor.model, covariance)
        precision = invert(covariance + jnp.diag(factor.model.null_padding)).inverse
        inverse = inverse - product @ precision @ product.T
    total = factor.products.response_squares
    penalized_rss = compute_residual_sum(total, total - system.squares + solved.quadratic_form)

    # The terms' changes to first order in the penalty, and in the rest of the reduced system.
    def contract_penalty(params: Array) -> Array:
        system = factor.reduce(params)
        logdet = jnp.diag(inverse) @ system.diagonal - system.penalty_logdet
        return jnp.stack([logdet, solution**2 @ system.diagonal])

    def contract_tangent(tangent: ReducedSystem) -> Array:
        squares = tangent.squares + solution @ (tangent.matrix @ solution - 2 * tangent.vector)
        return jnp.stack([tangent.logdet + jnp.vdot(inverse, tangent.matrix), squares])

    def differentiate(params: Array, direction: Array) -> ReducedSystem:
        return jax.jvp(factor.reduce, (params,), (direction,))[1]

    gradient = jax.jacfwd(contract_penalty)(params)
    hessian = jax.jacfwd(jax.jacfwd(contract_penalty))(params)
    diagonals = jax.jacfwd(lambda x: factor.reduce(x).diagonal)(params).T
    residuals, traces = -diagonals * solution, diagonals @ inverse**2 @ diagonals.T
    if len(indices := _find_matrix_parameters(factor)):
        identity, pairs = np.eye(len(params)), np.triu_indices(len(indices))
        directions, penalties = identity[indices], np.delete(identity, indices, axis=0)
        scale = jnp.sqrt(jnp.diag(system.matrix) + system.diagonal)
        row_scales = jnp.vstack([scale, jnp.sqrt(penalties @ diagonals)]).T
        probes = _build_probes(len(solution))[:, None]
        images = jnp.tensordot(inverse, row_scales[:, :, None] * probes, 1)
        operands = jnp.hstack([probes / scale[:, None, None], images])

        def compute_first_order(direction: Array) -> tuple[Array, Array, Array]:
            tangent = differentiate(params, direction)
            residual = tangent.vector - tangent.matrix @ solution
            return contract_tangent(tangent), residual, jnp.tensordot(tangent.matrix, operands, 1)

        def compute_second_order(pair: Array) -> Array:
            first = partial(differentiate, direction=pair[0])
            return contract_tangent(jax.jvp(first, (params,), (pair[1],))[1])

        slopes, matrix_residuals, products = lax.map(compute_first_order, directions)
        gradient += slopes.T @ directions
        residuals += directions.T @ matrix_residuals
        curvatures = lax.map(compute_second_order, directions[np.transpose(pairs)]).T
        rows, columns = indices[np.array(pairs)]
        hessian = hessian.at[:, rows, columns].add(curvatures)
        hessian = hessian.at[:, columns, rows].add(curvatures * (rows != columns))
        pure = jnp.einsum("kcr,lcr->kl", products[:, :, 1], inverse @ products[:, :, 0])
        mixed = jnp.einsum("kcjr,cjr->kj", products[:, :, 2:], images[:, 1:])
        estimated = directions.T @ (pure @ directions / 2 + mixed @ penalties)
        traces += estimated + estimated.T
    hessian -= jnp.stack([traces, 2 * residuals @ solved.inverse @ residuals.T])
    return _Expansion(jnp.stack([logdet, penalized_rss]), gradient, hessian)


def _build_probes(size: int) -> np.ndarray:
    """Z with E[ZZ'] = I. ZZ' is exactly I on any `PROBE_COUNT` consecutive columns."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
    return signs[:, None] * np.eye(PROBE_COUNT)[np.arange(size) % PROBE_COUNT]


def _find_matrix_parameters(factor: DenseFactorization) -> np.ndarray:
    """The indices of the parameters that `ReducedSystem.matrix` depends on."""
    random, design = factor.model.random, factor.model.design
    ordinary = enumerate(random.large_terms, len(design.blocks) - len(random.large_terms))
    parents = [structure for i, structure in ordinary if i not in design.dense_block_indices]
    mask = np.zeros(factor.model.penalty_count + random.theta_count, bool)
    for structure in (*random.groups, *parents, *random.theta_structures):
        mask[structure.indices] = True
    return np.flatnonzero(mask)
