"""Elimination of the groups and then of each parent factor, in time linear in their levels.

Eliminating a level changes only the cross-products of its parents and of the dense columns. Arrays
have the levels on their last axis, and the columns [parents' effects, y, dense columns].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.sparsity import CrossTable, Sparsity
from jaxsmooth.core.factorizations.groups import (
    LowerTriangle,
    compute_conditional_covariance,
    multiply_symmetric,
)
from jaxsmooth.core.factorizations.level_inverse import EliminationStep, LevelInverse
from jaxsmooth.core.model.cross_products import CrossProducts
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.derivatives import attach_reference_jvp
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import SparseFactor, stack_factors


class _Step(NamedTuple):
    covariance: LowerTriangle  # M
    regression: Array  # MB, (q, a + 1 + w, m)
    parent_width: int  # a


class LevelElimination(NamedTuple):
    model: WorkingModel
    sparsity: Sparsity
    logdet: Array  # Σ log|Λ'GΛ + I|
    matrix: Array  # the dense columns' cross-products, minus Σ B'MB
    response_term: Array  # the row of y in Σ B'MB, over [y, dense columns]
    steps: list[_Step]
    table_regression: AnyArray  # (q, tiles, TILE_SIZE)

    def substitute(self, dense: Array) -> Coefficients:
        """All coefficients, given those of the dense columns."""
        design, table = self.model.design, self.sparsity.table
        blocks = tuple(design.dense_block_indices)
        parts = dict(zip(blocks, _split(dense, [design.sizes[i] for i in blocks]), strict=True))
        bordered, path = jnp.append(-1.0, dense), jnp.zeros((0, 1))
        for depth, (_, regression, a) in reversed(list(enumerate(self.steps))):
            effects = -bordered[: regression.shape[1] - a] @ regression[:, a:]
            if a:
                path = path[:, self.sparsity.parent_codes[depth]]
                effects -= jnp.sum(regression[:, :a] * path, axis=1)
            path = jnp.concatenate([effects, path]) if a else effects
            if depth:
                blocks = self.sparsity.parent_blocks[depth - 1]
                by_term = _split(effects, [design.blocks[i].width for i in blocks])
                parts |= {i: values.T.ravel() for i, values in zip(blocks, by_term, strict=True)}
        if table is not None:
            fitted = jnp.sum(self.table_regression * dense[table.columns], axis=2)
            effects -= _sum_by_level(fitted, table.groups, effects.shape[1])
        return Coefficients(jnp.concatenate([parts[i] for i in sorted(parts)]), effects.T)

    def build_inverse(self) -> LevelInverse:
        steps = []
        for covariance, regression, a in self.steps:
            identity = jnp.eye(len(regression))[:, :, None]
            matrices = multiply_symmetric(covariance, identity), jnp.delete(regression, a, axis=1)
            steps.append(EliminationStep(*(jnp.moveaxis(matrix, 2, 0) for matrix in matrices)))
        table_regression = self.table_regression
        return LevelInverse(
            self.sparsity.map_rows(lambda rows: rows[:0]),
            tuple(steps),
            None if table_regression is None else jnp.moveaxis(table_regression, 0, 2),
        )


def eliminate_levels(
    model: WorkingModel, products: CrossProducts, params: Array
) -> LevelElimination:
    design, (gram, rhs, *_) = model.design, products
    sparsity = design.sparsity
    assert sparsity is not None
    size, table = 1 + len(gram.dense), sparsity.table
    parent_widths = [sum(design.blocks[i].width for i in terms) for terms in sparsity.parent_blocks]
    multiplicities = (
        jnp.ones(()) if model.group_multiplicities is None else model.group_multiplicities
    )
    divisor = jnp.where(multiplicities == 0, 1, multiplicities)

    a = sum(parent_widths)
    border = jnp.concatenate([gram.cross[..., :a], rhs.groups[..., None], gram.cross[..., a:]], 2)
    within, border = (part.transpose(1, 2, 0) / divisor for part in (gram.groups, border))
    factor = model.random.build_group_factor(params)
    logdets, covariance = compute_conditional_covariance(factor, within)
    steps = [_Step(covariance, multiply_symmetric(covariance, border), a)]
    logdet, border = jnp.sum(multiplicities * logdets), border * multiplicities
    leading, update = _compute_updates(steps[0], border)
    matrix, table_regression = gram.dense, None
    leading = jnp.pad(leading, [(0, 0), (0, size - len(leading))])
    if a:
        update = _sum_by_level(update, sparsity.parent_codes[0], len(gram.parents))
        update = jnp.pad(update, [(0, 0), (0, a + size - update.shape[1]), (0, 0)])
    if table is not None:
        entries = jnp.moveaxis(gram.table, 2, 0)
        by_tile = jax.tree.map(
            lambda values: (values / divisor)[..., table.groups, None], covariance
        )
        table_regression = multiply_symmetric(by_tile, entries)
        matrix = _subtract_table(matrix, table, table_regression, entries)
        by_group = steps[0].regression.transpose(2, 0, 1)[table.groups]
        mixed: AnyArray = sum(
            values[:, :, None] * by_group[:, None, i] for i, values in enumerate(entries)
        )
        leading += jnp.zeros((size, len(leading))).at[1 + table.columns].add(mixed[..., a:]).T
        if a:
            parents = jnp.asarray(sparsity.parent_codes[0])[table.groups, None]
            update = update.at[:, a + 1 + table.columns, parents].add(
                jnp.moveaxis(mixed[..., :a], 2, 0)
            )
    response_term, w = leading[0], len(leading) - 1
    matrix = matrix.at[:w].add(-leading[1:, 1:]).at[w:, :w].add(-leading[1:, 1 + w :].T)
    if a:
        system = jnp.insert(gram.parents, a, 0, axis=2).transpose(1, 2, 0) - update

    rhs_by_block = _split(rhs.dense, design.sizes)
    for depth, (blocks, q) in enumerate(zip(sparsity.parent_blocks, parent_widths, strict=True), 1):
        level_count, a = system.shape[2], a - q
        level_rhs = jnp.hstack([rhs_by_block[i].reshape(level_count, -1) for i in blocks])
        border = system[:q, q:].at[:, a].add(level_rhs.T)
        factor = stack_factors([_build_block_factor(model, params, i) for i in blocks])
        logdets, covariance = compute_conditional_covariance(factor, system[:q, :q])
        steps.append(_Step(covariance, multiply_symmetric(covariance, border), a))
        leading, update = _compute_updates(steps[-1], border)
        logdet += jnp.sum(logdets)
        matrix, response_term = matrix - leading[1:, 1:], response_term + leading[0]
        if a:
            parent_count = design.blocks[sparsity.parent_blocks[depth][0]].cell_count
            system = system[q:, q:] - update
            system = _sum_by_level(system, sparsity.parent_codes[depth], parent_count)
    return LevelElimination(model, sparsity, logdet, matrix, response_term, steps, table_regression)


def _compute_updates(step: _Step, border: Array) -> tuple[Array, Array]:
    """B'MB: summed over the levels for [y, dense columns], and by level for the parents' rows."""
    _, regression, a = step
    total = jnp.einsum("iam,ibm->ab", regression[:, a:], border[:, a:])
    return total, jnp.sum(regression[:, :a, None] * border[:, None], axis=0)


def _subtract_table_products(
    matrix: Array, table: CrossTable, regression: Array, entries: Array
) -> Array:
    """`matrix` minus the part of Σ B'MB in which both columns are in the table."""
    columns = jnp.asarray(table.columns)

    def subtract_chunk(flattened: Array, pairs: Array) -> tuple[Array, None]:
        first, second = pairs
        products = sum(
            -left[first][:, :, None] * right[second][:, None]
            for left, right in zip(regression, entries, strict=True)
        )
        targets = flattened.at[columns[first][:, :, None] * len(matrix) + columns[second][:, None]]
        return targets.add(products, mode="promise_in_bounds", wrap_negative_indices=False), None

    return lax.scan(subtract_chunk, matrix.ravel(), table.pairs)[0].reshape(matrix.shape)


# Plain differentiation would merge the loop with its tangent's, so XLA could not share its result.
_subtract_table = attach_reference_jvp(_subtract_table_products, _subtract_table_products)


def _build_block_factor(model: WorkingModel, params: Array, index: int) -> SparseFactor:
    """Λ for one level of the term in block `index`."""
    first_column = sum(model.design.sizes[:index])
    for term in model.random.dense_terms:
        if term.first_column == first_column:
            return term.structure.build_sparse_factor(model.random.compute_entries(params))
    diagonal = model.penalty.compute_total(jnp.exp(params[: model.penalty_count]))[1]
    width = model.design.blocks[index].width
    return {(j, j): diagonal[first_column + j] ** -0.5 for j in range(width)}


def _sum_by_level(values: Array, codes: Array, level_count: int) -> Array:
    return jax.ops.segment_sum(values.T, codes, level_count, mode="promise_in_bounds").T


def _split(values: Array, sizes: list[int]) -> list[Array]:
    return jnp.split(values, np.cumsum(sizes)[:-1])
