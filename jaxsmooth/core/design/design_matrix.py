"""The design matrix C as an operator: C'WC, C'v and Cθ, a chunk of rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import (
    Block,
    DenseBlock,
    IndicatorBlock,
    ProductBlock,
    RowMap,
    SplineBlock,
    multiply_block,
)
from jaxsmooth.core.design.cell_sums import add_by_cell
from jaxsmooth.core.design.gram_products import compute_gram, compute_quadratic_forms
from jaxsmooth.core.design.sparsity import Sparsity
from jaxsmooth.core.numerics.linalg import crossprod
from jaxsmooth.core.numerics.pytrees import AnyArray, static

CHUNK_ROWS = 2048
UNCHUNKED_ROWS = 16_384
MAX_SPARSE_WIDTH = 32


class Coefficients(NamedTuple):
    """One value per column: p dense columns, and q for each of m groups."""

    dense: AnyArray  # (p,)
    groups: AnyArray = None  # (m, q)


class FactoredInverse(Protocol):
    """A pytree of the steps that eliminate all but the columns of `Gram.dense` from A."""

    def eliminate_rows(self, design: "DesignMatrix") -> tuple[Array, Array]:
        """Each row's part of c'A⁻¹c in those steps, (n,), and what remains of the row, (n, d)."""
        ...


class Gram(NamedTuple):
    """The blocks of a symmetric matrix that has the sparsity pattern of C'WC.

    Without a `Sparsity`, d = w = p and a = 0. With one, the parents have a effects for each row,
    d columns are dense, and the first w of those are not in the table.
    """

    dense: AnyArray  # (d, d)
    cross: AnyArray = None  # (m, q, a + w)
    groups: AnyArray = None  # (m, q, q)
    table: AnyArray = None  # (tiles, TILE_SIZE, q)
    parents: AnyArray = None  # (levels of the first parent, a, a + d)
    factored: FactoredInverse | None = None  # of an inverse, for entries outside the pattern


@register_dataclass
@dataclass(frozen=True)
class DesignMatrix:
    """Blocks of columns, each with an optional change of basis, and the largest grouping factor."""

    blocks: tuple[Block, ...]
    bases: tuple[AnyArray | None, ...]
    groups: Block | None
    n: int = static()
    sparsity: Sparsity | None = None

    @classmethod
    def from_matrix(cls, matrix: AnyArray, groups: Block | None = None) -> "DesignMatrix":
        return cls((DenseBlock(matrix),), (None,), groups, len(matrix))

    @property
    def sizes(self) -> list[int]:
        pairs = zip(self.blocks, self.bases, strict=True)
        return [block.size if basis is None else basis.shape[-1] for block, basis in pairs]

    @property
    def dense_block_indices(self) -> list[int]:
        """The blocks whose columns `Gram.dense` has."""
        parents = () if self.sparsity is None else self.sparsity.all_parent_blocks
        return [i for i in range(len(self.blocks)) if i not in parents]

    @property
    def is_matrix(self) -> bool:
        return (
            len(self.blocks) == 1
            and isinstance(self.blocks[0], DenseBlock)
            and self.bases[0] is None
        )

    def map_rows(self, function: RowMap, n: int) -> "DesignMatrix":
        groups = None if self.groups is None else self.groups.map_rows(function)
        blocks = tuple(block.map_rows(function) for block in self.blocks)
        sparsity = None if self.sparsity is None else self.sparsity.map_rows(function)
        return replace(self, blocks=blocks, groups=groups, n=n, sparsity=sparsity)

    def select_blocks(self, indices: Sequence[int]) -> "DesignMatrix":
        """The design of the blocks at `indices`, without the groups."""
        blocks = tuple(self.blocks[i] for i in indices)
        return DesignMatrix(blocks, tuple(self.bases[i] for i in indices), None, self.n)

    def get_block_columns(self, indices: Sequence[int]) -> np.ndarray:
        ends = np.cumsum([0, *self.sizes])
        return np.concatenate([np.zeros(0, int), *(np.arange(*ends[i : i + 2]) for i in indices)])

    def cache_interval_indices(self) -> "DesignMatrix":
        return replace(self, blocks=tuple(block.cache_interval_indices() for block in self.blocks))

    def to_matrix(self) -> AnyArray:
        """Materialize the columns outside `groups`, (n, p)."""
        parts = [
            block.values
            if basis is None and isinstance(block, DenseBlock)
            else multiply_block(block, np.eye(block.size) if basis is None else basis)
            for block, basis in zip(self.blocks, self.bases, strict=True)
        ]
        return parts[0] if len(parts) == 1 else parts[0].__array_namespace__().hstack(parts)

    def multiply(self, dense: AnyArray, groups: AnyArray | None = None) -> AnyArray:
        """Compute Cθ without chunking. `dense` may be a matrix if `groups` is None."""
        ends = np.cumsum(self.sizes)
        total = 0.0
        if self.groups is not None and groups is not None:
            total = multiply_block(self.groups, groups.ravel())
        for block, basis, end, size in zip(self.blocks, self.bases, ends, self.sizes, strict=True):
            coefs = dense[end - size : end]
            total = total + multiply_block(block, coefs if basis is None else basis @ coefs)
        return total

    def matvec(self, coefs: Coefficients) -> Array:
        """Compute Cθ, (n,)."""
        return self._map_chunks(lambda chunk: chunk.multiply(*coefs), UNCHUNKED_ROWS)

    def multiply_leading_columns(self, inverse: Gram, count: int) -> AnyArray:
        """Compute C·A⁻¹[:, :count], (n, count), for columns that are not random effects."""
        product = self.select_blocks(self.dense_block_indices).multiply(inverse.dense[:, :count])
        a = 0 if inverse.parents is None else inverse.parents.shape[1]
        for block, cross in ((self.groups, inverse.cross), (self._parent_block, inverse.parents)):
            if block is not None:  # `cross` is the sum of both triangles
                product += multiply_block(block, cross[..., a : a + count].reshape(-1, count)) / 2
        return product

    def get_level_blocks(self, matrix: Gram, index: int) -> np.ndarray:
        """Each level's diagonal block of `matrix`, (levels, q, q), for the block at `index`."""
        q = self.blocks[index].width
        if index in (dense := self.dense_block_indices):
            start = sum(self.sizes[i] for i in dense[: dense.index(index)])
            columns = np.arange(start, start + self.sizes[index])
            if (basis := self.bases[index]) is not None:
                left = (basis @ matrix.dense[np.ix_(columns, columns)]).reshape(-1, q, len(columns))
                return left @ basis.reshape(left.shape).mT
            return matrix.dense[columns.reshape(-1, q, 1), columns.reshape(-1, 1, q)]
        assert self.sparsity is not None
        parents = self.sparsity.all_parent_blocks
        start = sum(self.blocks[i].width for i in parents[: parents.index(index)])
        # `parents` repeats a level's block for each level of the first parent that it contains.
        descendants = np.zeros(self.blocks[index].cell_count, int)
        descendants[self.blocks[index].get_sparse_rows()[0]] = self.merge_blocks(parents)[0]
        return matrix.parents[descendants, start : start + q, start : start + q]

    def rmatvec(self, values: Array) -> Coefficients:
        """Compute C'v for `values` v, (n,)."""

        def add_chunk(sums: list, chunk: DesignMatrix, values: Array) -> list:
            return [
                _accumulate(cell_sums, block, None, values)
                for cell_sums, block in zip(sums, chunk._all_blocks, strict=True)
            ]

        zeros = [jnp.zeros((block.cell_count, block.width)) for block in self._all_blocks]
        sums = self._reduce_chunks(add_chunk, zeros, values)
        dense = [
            _project_sums(cell_sums, block, basis)
            for cell_sums, block, basis in zip(sums, self.blocks, self.bases, strict=False)
        ]
        return Coefficients(jnp.concatenate(dense), None if self.groups is None else sums[-1])

    def compute_gram(self, weights: Array) -> Gram:
        """Compute C'WC."""
        if self.sparsity is None:
            return self._compute_dense_gram(weights)
        assert self.groups is not None
        dense_blocks, parent_block = self.dense_block_indices, self._parent_block
        dense = self.select_blocks(dense_blocks)
        leading = self.select_blocks(
            [i for i in dense_blocks if i not in self.sparsity.table_blocks]
        )
        table = parents = None
        if parent_block is not None:
            by_parent = replace(dense, groups=parent_block)._compute_dense_gram(weights, True)
            parents = jnp.concatenate([by_parent.groups, by_parent.cross], axis=2)
            blocks, bases = (parent_block.inner, *leading.blocks), (None, *leading.bases)
            leading = replace(leading, blocks=blocks, bases=bases)
        if (pattern := self.sparsity.table) is not None:
            crossed = self.merge_blocks(self.sparsity.table_blocks)[1] * weights[:, None]
            products = crossed[:, :, None] * self.groups.get_sparse_rows()[1][:, None]
            table = jnp.zeros((pattern.columns.size, self.groups.width))
            table = table.at[pattern.row_entries].add(products)
            table = table.reshape(*pattern.columns.shape, -1)
        by_group = replace(leading, groups=self.groups)._compute_dense_gram(weights, True)
        dense_gram = dense._compute_dense_gram(weights).dense
        return by_group._replace(dense=dense_gram, table=table, parents=parents)

    def _compute_dense_gram(self, weights: Array, only_groups: bool = False) -> Gram:
        """Products are summed by pair of cells before the change of basis."""
        densified = jax.eval_shape(DesignMatrix._densify_wide_blocks, self)
        blocks, block_count = densified._all_blocks, len(self.blocks)
        all_pairs = combinations_with_replacement(range(len(blocks)), 2)
        pairs = [(a, b) for a, b in all_pairs if b == block_count or not only_groups]

        def add_chunk(sums: list, chunk: DesignMatrix, weights: Array) -> list:
            chunk_blocks = chunk._densify_wide_blocks()._all_blocks
            return [
                _accumulate(cell_sums, chunk_blocks[b], chunk_blocks[a], weights)
                for cell_sums, (a, b) in zip(sums, pairs, strict=True)
            ]

        def make_zeros(a: int, b: int) -> Array:
            cells = blocks[b].cell_count * (1 if a == b else blocks[a].cell_count)
            return jnp.zeros((cells, blocks[a].width * blocks[b].width))

        totals = self._reduce_chunks(add_chunk, [make_zeros(a, b) for a, b in pairs], weights)
        sums = dict(zip(pairs, totals, strict=True))
        basis_pairs = zip(self.bases, densified.bases, strict=True)
        bases = [None if new is None else old for old, new in basis_pairs] + [None]

        def assemble_block(b: int, a: int) -> Array:
            if a > b:
                return assemble_block(a, b).T
            if a == b:
                return _project_diagonal_sums(sums[a, a], blocks[a], bases[a])
            cell_sums = sums[a, b].reshape(
                blocks[b].cell_count, blocks[a].cell_count, blocks[b].width, -1
            )
            projected = _project_sums(cell_sums.transpose(1, 3, 0, 2), blocks[a], bases[a])
            return _project_sums(projected.transpose(1, 2, 0), blocks[b], bases[b])

        indices, dense = range(block_count), None
        if not only_groups:
            dense = jnp.block([[assemble_block(b, a) for a in indices] for b in indices])
        if self.groups is None:
            return Gram(dense)
        shape = (self.groups.cell_count, self.groups.width, -1)
        cross = jnp.hstack([assemble_block(block_count, a) for a in indices])
        return Gram(dense, cross.reshape(shape), sums[block_count, block_count].reshape(shape))

    def compute_quadratic_forms(self, matrix: Gram) -> Array:
        """Compute Σ matrix ∘ cc' for each row c. This is the adjoint of `compute_gram`."""
        if self.is_matrix and self.groups is None:
            return compute_quadratic_forms(self.to_matrix(), matrix.dense)
        if self.sparsity is None and matrix.factored is not None:
            inverse = jax.tree.map(jnp.asarray, matrix)
            return self._map_chunks(lambda rows: rows._compute_factored_forms(inverse), CHUNK_ROWS)
        return jax.vjp(self.compute_gram, jnp.ones(self.n))[1](matrix._replace(factored=None))[0]

    def _compute_factored_forms(self, inverse: Gram) -> Array:
        """c'A⁻¹c for rows that may combine levels in ways that the fitted rows do not."""
        assert inverse.factored is not None
        forms, remainder = inverse.factored.eliminate_rows(self)
        return forms + compute_quadratic_forms(remainder, inverse.dense)

    def merge_blocks(self, indices: Sequence[int]) -> tuple[AnyArray, AnyArray]:
        """The first block's cell indices, and the values of all the blocks at `indices`."""
        cells, values = zip(*(self.blocks[i].get_sparse_rows() for i in indices), strict=True)
        xp = jnp if any(isinstance(part, Array) for part in values) else np
        return cells[0], xp.hstack(values)

    @property
    def _parent_block(self) -> ProductBlock | None:
        """The values of all parents, in the cells of the first."""
        if self.sparsity is None or not (indices := self.sparsity.all_parent_blocks):
            return None
        codes, values = self.merge_blocks(indices)
        level_count = self.blocks[indices[0]].cell_count
        return ProductBlock(IndicatorBlock(codes, level_count), DenseBlock(values))

    def _densify_wide_blocks(self) -> "DesignMatrix":
        """Materialize the blocks that are too wide to benefit from the sparse format."""
        parts = [
            (DenseBlock(multiply_block(block, basis)), None)
            if basis is not None and block.width > MAX_SPARSE_WIDTH
            else (block, basis)
            for block, basis in zip(self.blocks, self.bases, strict=True)
        ]
        blocks, bases = zip(*parts, strict=True)
        return DesignMatrix(blocks, bases, self.groups, self.n)

    @property
    def _all_blocks(self) -> tuple[Block, ...]:
        return self.blocks if self.groups is None else (*self.blocks, self.groups)

    def _map_chunks(self, function: Callable[["DesignMatrix"], Array], max_rows: int) -> Array:
        """Apply `function`, which gives a value for each row, in chunks if n exceeds `max_rows`."""
        if self.n <= max_rows:
            return function(self)
        chunks = self.map_rows(_pad_to_chunks, CHUNK_ROWS)
        rows = lax.map(lambda i: function(_slice_chunk(chunks, i)), _get_chunk_indices(self.n))
        return rows.ravel()[: self.n]

    def _reduce_chunks(
        self, add_chunk: Callable[[Any, "DesignMatrix", Array], Any], total: Any, values: Array
    ) -> Any:
        if self.n <= UNCHUNKED_ROWS:
            return add_chunk(total, self, values)
        chunks = self.map_rows(_pad_to_chunks, CHUNK_ROWS)
        steps = (_get_chunk_indices(self.n), _pad_to_chunks(values).reshape(-1, CHUNK_ROWS))

        def add_step(total: Any, step: tuple[Array, Array]) -> tuple[Any, None]:
            return add_chunk(total, _slice_chunk(chunks, step[0]), step[1]), None

        return lax.scan(add_step, total, steps)[0]


def _pad_to_chunks(values: Array) -> Array:
    padding = [(0, -len(values) % CHUNK_ROWS)] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, padding)


def _get_chunk_indices(n: int) -> Array:
    return jnp.arange(-(-n // CHUNK_ROWS))


def _slice_chunk(chunks: DesignMatrix, index: Array) -> DesignMatrix:
    start = index * CHUNK_ROWS
    return chunks.map_rows(
        lambda rows: lax.dynamic_slice_in_dim(rows, start, CHUNK_ROWS), CHUNK_ROWS
    )


def _accumulate(cell_sums: Array, block: Block, other: Block | None, weights: Array) -> Array:
    """Add each row's weighted values in `block`, times those in `other`, to its cell's sum."""
    cell, values = block.get_sparse_rows()
    if other is None:
        if block.cell_count == 1:
            return cell_sums + weights @ values
        return add_by_cell(cell_sums, cell, values, weights)
    if other is block and isinstance(block, SplineBlock) and not block.deriv:
        # Products of powers repeat, so only the distinct ones are summed.
        powers = np.arange(block.width)
        moments = jnp.zeros((block.cell_count, 2 * block.width - 1))
        squared_block = replace(block, degree=2 * block.degree)
        moments = add_by_cell(moments, *squared_block.get_sparse_rows(), weights)
        return cell_sums + moments[:, np.add.outer(powers, powers).ravel()]
    other_cell, other_values = other.get_sparse_rows()
    if len(cell_sums) == 1:
        if other is block:
            return cell_sums + compute_gram(values, weights).ravel()
        return cell_sums + crossprod(values * weights[:, None], other_values).ravel()
    if other is not block:
        cell = cell * other.cell_count + other_cell
    products = values[:, :, None] * other_values[:, None, :]
    return add_by_cell(cell_sums, cell, products.reshape(len(cell), -1), weights)


def _project_sums(cell_sums: Array, block: Block, basis: Array | None) -> Array:
    """Map sums by cell, (cells, width, ...), to the block's columns in `basis`."""
    flattened = cell_sums.reshape(block.size, *cell_sums.shape[2:])
    return flattened if basis is None else jnp.tensordot(basis, flattened, (0, 0))


def _project_diagonal_sums(cell_sums: Array, block: Block, basis: Array | None) -> Array:
    by_cell = cell_sums.reshape(block.cell_count, block.width, block.width)
    if basis is None:
        same_cell = jnp.eye(block.cell_count, dtype=bool)[:, None, :, None]
        return jnp.where(same_cell, by_cell[:, :, None], 0).reshape(block.size, block.size)
    projected = by_cell @ basis.reshape(block.cell_count, block.width, -1)
    return crossprod(basis, projected.reshape(basis.shape))
