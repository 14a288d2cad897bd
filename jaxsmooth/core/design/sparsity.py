"""Which cross-products of a design's grouping factors can be nonzero.

The largest factor's levels are the *groups*. A *parent* factor contains each level of the previous
factor of the chain in one of its levels, so its cross-products are block diagonal. Any other factor
is *crossed*, and its cross-products with the groups are a sparse table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import Block, RowMap
from jaxsmooth.core.numerics.pytrees import AnyArray, static

MIN_SPARSE_COLUMNS = 65  # fewer columns are cheaper as dense ones, whose programs are shared
TILE_SIZE, CHUNK_PAIRS = 4, 2048
MAX_TILE_PAIRS = 2**25
# In nanoseconds: a product of two table entries, a dense entry, and a dense multiply-add.
PAIR_COST, DENSE_ENTRY_COST, DENSE_PRODUCT_COST = 5.0, 10.0, 0.02


@register_dataclass
@dataclass(frozen=True)
class CrossTable:
    """The dense columns that each group's rows reach, in tiles. The last tile has no entries."""

    row_entries: AnyArray  # (n, w): the flat index in `columns` of each crossed value of a row
    columns: AnyArray  # (tiles, TILE_SIZE), padded with column 0
    groups: AnyArray  # (tiles,)
    first_tiles: AnyArray  # (m + 1,)
    pairs: AnyArray  # (chunks, 2, CHUNK_PAIRS): the ordered pairs of tiles of one group
    max_tile_count: int = static()  # of a group


@register_dataclass
@dataclass(frozen=True)
class Sparsity:
    """The *dense* columns are all but the parents', in their order in the design."""

    parent_codes: tuple[AnyArray, ...]  # for the groups, and each parent, its levels' next level
    table: CrossTable | None
    parent_blocks: tuple[tuple[int, ...], ...] = static()  # the block indices of each parent
    table_blocks: tuple[int, ...] = static()  # the last dense blocks

    @property
    def all_parent_blocks(self) -> tuple[int, ...]:
        return sum(self.parent_blocks, ())

    def map_rows(self, function: RowMap) -> "Sparsity":
        if self.table is None:
            return self
        return replace(
            self, table=replace(self.table, row_entries=function(self.table.row_entries))
        )


def find_parent_codes(codes: np.ndarray, level_count: int, other: np.ndarray) -> np.ndarray | None:
    """The code in `other` of each level of `codes`; None unless each level has only one."""
    parents = np.zeros(level_count, np.int32)
    parents[codes] = other
    return parents if np.array_equal(parents[codes], other) else None


def find_sparsity(
    groups: Block, sizes: list[int], random_blocks: Mapping[int, Block]
) -> Sparsity | None:
    """The sparsity of NumPy blocks, or None if dense algebra is faster.

    Args:
        groups: The block of the largest grouping factor.
        sizes: The number of columns of each other block.
        random_blocks: Those of the other blocks whose cells are independent levels, by index.
    """
    if sum(block.size for block in random_blocks.values()) < MIN_SPARSE_COLUMNS:
        return None
    codes = {index: block.get_sparse_rows()[0] for index, block in random_blocks.items()}
    group_codes = groups.get_sparse_rows()[0]
    child, level_count = group_codes, groups.cell_count
    parent_codes, parent_blocks = [], []
    for index in sorted(codes, key=lambda index: -random_blocks[index].cell_count):
        if index not in codes:
            continue
        terms = tuple(i for i in codes if np.array_equal(codes[i], codes[index]))
        parents = find_parent_codes(child, level_count, codes[index])
        if parents is not None and sum(sizes[i] for i in terms) >= MIN_SPARSE_COLUMNS:
            parent_codes.append(parents)
            parent_blocks.append(terms)
            child, level_count = codes[index], random_blocks[index].cell_count
            codes = {i: values for i, values in codes.items() if i not in terms}

    dense = [i for i in range(len(sizes)) if not any(i in terms for terms in parent_blocks)]
    table = None
    is_trailing = dense[len(dense) - len(codes) :] == list(codes)
    if is_trailing and sum(sizes[i] for i in codes) >= MIN_SPARSE_COLUMNS:
        starts = dict(zip(dense, np.cumsum([0, *(sizes[i] for i in dense)]), strict=False))
        columns = [starts[i] + random_blocks[i].get_column_indices(codes[i]) for i in codes]
        table = _build_table(groups, group_codes, np.hstack(columns), sum(sizes[i] for i in dense))
    if table is None and not parent_blocks:
        return None
    return Sparsity(
        tuple(parent_codes), table, tuple(parent_blocks), () if table is None else tuple(codes)
    )


def _build_table(
    groups: Block, group_codes: np.ndarray, row_columns: np.ndarray, column_count: int
) -> CrossTable | None:
    """The table of the columns (n, w) that the rows reach; None if it is too full to be faster."""
    keys = group_codes[:, None].astype(np.int64) * column_count + row_columns
    keys, key_indices = np.unique(keys, return_inverse=True)
    entry_groups, entry_columns = np.divmod(keys, column_count)
    entry_counts = np.bincount(entry_groups, minlength=groups.cell_count)
    tile_counts = -(-entry_counts // TILE_SIZE)
    pair_count = int(tile_counts @ tile_counts)
    dense_cost = groups.size * column_count * (DENSE_ENTRY_COST + DENSE_PRODUCT_COST * column_count)
    if pair_count > MAX_TILE_PAIRS or PAIR_COST * TILE_SIZE**2 * pair_count > dense_cost:
        return None
    first_tiles = np.append(0, np.cumsum(tile_counts))
    entries = _concatenate_ranges(TILE_SIZE * first_tiles[:-1], entry_counts)
    columns = np.zeros((first_tiles[-1] + 1) * TILE_SIZE, int)
    columns[entries] = entry_columns
    tile_groups = np.repeat(np.arange(groups.cell_count), tile_counts)
    partner_counts = tile_counts[tile_groups]
    pairs = [
        np.repeat(np.arange(len(tile_groups)), partner_counts),
        _concatenate_ranges(first_tiles[tile_groups], partner_counts),
    ]
    padded = np.pad(
        pairs, [(0, 0), (0, -pair_count % CHUNK_PAIRS)], constant_values=first_tiles[-1]
    )
    chunks, tile_groups = (
        padded.reshape(2, -1, CHUNK_PAIRS).swapaxes(0, 1),
        np.append(tile_groups, 0),
    )
    row_entries = entries[key_indices].reshape(row_columns.shape)
    arrays = row_entries, columns.reshape(-1, TILE_SIZE), tile_groups, first_tiles, chunks
    table = CrossTable(*arrays, int(tile_counts.max()))
    return jax.tree.map(lambda indices: np.ascontiguousarray(indices, np.int32), table)


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
