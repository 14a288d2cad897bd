"""A⁻¹ of a sparse system, as the steps that eliminate its factors. A⁻¹ itself has no zeros.

For a row c = (z, x), whose part z belongs to the first factor, c'A⁻¹c is z'Mz plus the same form of
x − R'z in the inverse of the remaining system. That holds for any combination of levels.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.design.sparsity import Sparsity
from jaxsmooth.core.numerics.pytrees import AnyArray


class EliminationStep(NamedTuple):
    """The elimination of a factor with m levels and q effects, whose parents have a effects."""

    covariance: AnyArray  # M, (m, q, q)
    regression: AnyArray  # R, (m, q, a + w): on the parents' effects and the first w dense columns


class LevelInverse(NamedTuple):
    sparsity: Sparsity  # without rows
    steps: tuple[EliminationStep, ...]  # for the groups, and then for each parent
    table_regression: AnyArray  # the groups' R on the table's columns, (tiles, TILE_SIZE, q)

    def eliminate_rows(self, design: DesignMatrix) -> tuple[Array, Array]:
        assert design.groups is not None
        dense_blocks = replace(design, sparsity=self.sparsity).dense_block_indices
        dense_rows = jnp.asarray(design.select_blocks(dense_blocks).to_matrix())
        parent_rows = map(design.merge_blocks, self.sparsity.parent_blocks)
        factor_rows = [design.groups.get_sparse_rows(), *parent_rows]
        forms, widths = jnp.zeros(len(dense_rows)), [values.shape[1] for _, values in factor_rows]
        # Each entry is a level's codes, and values for its effects and for those of its parents.
        paths: list[tuple[Array, Array]] = []
        for depth, (step, (codes, values)) in enumerate(zip(self.steps, factor_rows, strict=True)):
            q, a = widths[depth], sum(widths[depth + 1 :])
            paths.append((codes, jnp.pad(values, [(0, 0), (0, a)])))
            next_paths = []
            for codes, values in paths:
                same_level = sum((codes == other)[:, None] * z[:, :q] for other, z in paths)
                forms += jnp.einsum(
                    "ni,nij,nj->n", values[:, :q], step.covariance[codes], same_level
                )
                fitted = jnp.sum(values[:, :q, None] * step.regression[codes], axis=1)
                dense_rows = dense_rows.at[:, : fitted.shape[1] - a].add(-fitted[:, a:])
                if a:
                    parents = self.sparsity.parent_codes[depth][codes]
                    next_paths.append((parents, values[:, q:] - fitted[:, :a]))
            paths = next_paths
        if self.sparsity.table is not None:
            dense_rows = self._subtract_table(*factor_rows[0], dense_rows)
        return forms, dense_rows

    def _subtract_table(self, codes: Array, values: Array, dense_rows: Array) -> Array:
        table = self.sparsity.table
        assert table is not None
        starts, stops = table.first_tiles[codes], table.first_tiles[codes + 1]
        row_indices = jnp.arange(len(codes))[:, None]

        def subtract_tile(offset: Array, rows: Array) -> Array:
            tiles = starts + offset
            fitted = jnp.sum(values[:, None] * self.table_regression[tiles], axis=2)
            return rows.at[row_indices, table.columns[tiles]].add(
                jnp.where((tiles < stops)[:, None], -fitted, 0)
            )

        return lax.fori_loop(0, table.max_tile_count, subtract_tile, dense_rows)
