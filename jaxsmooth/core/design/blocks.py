"""Blocks of design columns in a sparse row format, whose cost is proportional to the nonzeros.

Each row belongs to one of `cell_count` cells, and has `width` values there. The block has a column
for each value of each cell. Blocks hold NumPy or JAX arrays, and compute with the same library.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.numerics.pytrees import AnyArray, static

RowMap = Callable[[AnyArray], AnyArray]

MAX_LINEAR_SEARCH_CELLS = 64


class Block:
    @property
    def cell_count(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.cell_count * self.width

    def get_sparse_rows(self) -> tuple[AnyArray, AnyArray]:
        """Return each row's cell index (n,) and its values (n, width)."""
        raise NotImplementedError

    def map_rows(self, function: RowMap) -> "Block":
        """Return the block with `function` applied to each array that has one entry per row."""
        raise NotImplementedError

    def cache_interval_indices(self) -> "Block":
        """Return the block with its rows' cell indices precomputed, for reuse across passes."""
        return self

    def get_column_indices(self, cell: np.ndarray) -> np.ndarray:
        return cell[:, None] * self.width + np.arange(self.width)


@register_dataclass
@dataclass(frozen=True)
class DenseBlock(Block):
    values: AnyArray  # (n, width)

    @property
    def cell_count(self) -> int:
        return 1

    @property
    def width(self) -> int:
        return self.values.shape[-1]

    def get_sparse_rows(self) -> tuple[AnyArray, AnyArray]:
        xp = self.values.__array_namespace__()
        return xp.zeros(len(self.values), np.int32), self.values

    def map_rows(self, function: RowMap) -> "DenseBlock":
        return DenseBlock(function(self.values))


@register_dataclass
@dataclass(frozen=True)
class IndicatorBlock(Block):
    """A column for each level of a factor. The code −1 gives a row of zeros."""

    codes: AnyArray
    level_count: int = static()

    @property
    def cell_count(self) -> int:
        return self.level_count

    @property
    def width(self) -> int:
        return 1

    def get_sparse_rows(self) -> tuple[AnyArray, AnyArray]:
        return self.codes.clip(0), (self.codes >= 0).astype(float)[:, None]

    def map_rows(self, function: RowMap) -> "IndicatorBlock":
        return IndicatorBlock(function(self.codes), self.level_count)


@register_dataclass
@dataclass(frozen=True)
class SplineBlock(Block):
    """The products aʲbᵈ⁻ʲ of x's distances a and b to the breaks below and above it.

    A basis matrix combines them into splines. Unlike powers of a alone, they are accurate at both
    ends of a long interval. The cells are the intervals, and one more on each side, where b is 1.
    """

    x: AnyArray
    breaks: AnyArray
    degree: int = static()
    periodic: bool = static()
    deriv: int = static(default=0)
    cell: AnyArray | None = None

    @property
    def cell_count(self) -> int:
        return self.breaks.shape[-1] + 1

    @property
    def width(self) -> int:
        return self.degree + 1

    def get_sparse_rows(self) -> tuple[AnyArray, AnyArray]:
        xp = self.x.__array_namespace__()
        cell = xp.astype(self.cache_interval_indices().cell, np.int32)
        x = self._wrap_periodic()
        is_interior = (cell > 0) & (cell < self.cell_count - 1)
        a = x - xp.take(self.breaks, cell - 1, mode="clip")
        b = xp.where(is_interior, xp.take(self.breaks, cell, mode="clip") - x, 1)
        powers, degree = np.arange(self.width)[:, None], self.degree - self.deriv
        values = xp.broadcast_to((powers <= degree) * 1.0, (self.width, len(x)))
        for factor in range(degree):
            values = values * xp.where(powers > factor, a, b)
        for order in range(degree + 1, self.width):  # the product rule
            values = powers * xp.roll(values, 1, axis=0) - is_interior * (order - powers) * values
        return cell, values.T

    def map_rows(self, function: RowMap) -> "SplineBlock":
        return replace(
            self, x=function(self.x), cell=None if self.cell is None else function(self.cell)
        )

    def cache_interval_indices(self) -> "SplineBlock":
        if self.cell is not None:
            return self
        x, xp = self._wrap_periodic(), self.x.__array_namespace__()
        if xp is np or self.cell_count > MAX_LINEAR_SEARCH_CELLS:
            cell = xp.searchsorted(self.breaks[:-1], x, side="right")
        else:  # a vectorized linear search is faster than a binary one
            cell = sum((x >= start).astype(np.int32) for start in xp.unstack(self.breaks[:-1]))
        cell = cell + (x > self.breaks[-1])
        return replace(self, cell=cell.astype(np.min_scalar_type(self.cell_count)))

    def _wrap_periodic(self) -> AnyArray:
        if not self.periodic:
            return self.x
        start, end = self.breaks[0], self.breaks[-1]
        return (start + (self.x - start) % (end - start)).clip(None, end)


@register_dataclass
@dataclass(frozen=True)
class ProductBlock(Block):
    """The row-wise Kronecker product of two blocks. `inner`'s cells and values vary fastest."""

    outer: Block
    inner: Block

    @property
    def cell_count(self) -> int:
        return self.outer.cell_count * self.inner.cell_count

    @property
    def width(self) -> int:
        return self.outer.width * self.inner.width

    def get_sparse_rows(self) -> tuple[AnyArray, AnyArray]:
        outer_cell, outer = self.outer.get_sparse_rows()
        inner_cell, inner = self.inner.get_sparse_rows()
        values = (outer[:, :, None] * inner[:, None, :]).reshape(len(outer), self.width)
        return outer_cell * self.inner.cell_count + inner_cell, values

    def map_rows(self, function: RowMap) -> "ProductBlock":
        return ProductBlock(self.outer.map_rows(function), self.inner.map_rows(function))

    def cache_interval_indices(self) -> "ProductBlock":
        return ProductBlock(
            self.outer.cache_interval_indices(), self.inner.cache_interval_indices()
        )


def multiply_block(block: Block, matrix: AnyArray) -> AnyArray:
    """Multiply the block, (n, size), by a vector (size,) or a matrix (size, m)."""
    if isinstance(block, DenseBlock):
        return block.values @ matrix
    cell, values = block.get_sparse_rows()
    xp = values.__array_namespace__()
    by_cell = matrix.reshape(block.cell_count, block.width, *matrix.shape[1:])
    if xp is np:
        if by_cell.ndim == 2:
            return np.einsum("nw,nw->n", values, by_cell.take(cell, axis=0))
        return (values[:, None] @ by_cell.take(cell, axis=0))[:, 0]
    values = values.reshape(*values.shape, *[1] * (matrix.ndim - 1))
    terms = [
        values[:, j] * xp.take(by_cell[:, j], cell, axis=0, mode="clip") for j in range(block.width)
    ]
    return sum(terms[1:], terms[0])
