"""The local columns of a tensor product of bases. A smooth of one variable has one margin."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.design.blocks import Block, ProductBlock
from jaxsmooth.core.numerics.pytrees import AnyArray


def build_tensor_block(
    margins: Sequence[Basis], x: Sequence[AnyArray], margin: int = 0, deriv: int = 0
) -> Block:
    """The local columns at `x`, or their `deriv`th derivatives in the variable `x[margin]`."""
    blocks, start = [], 0
    for basis in margins:
        stop = start + basis.variable_count
        variable, order = (margin - start, deriv) if start <= margin < stop else (0, 0)
        blocks.append(basis.build_partial_block(x[start:stop], variable, order))
        start = stop
    return reduce(ProductBlock, blocks)


def build_tensor_coefficients(margins: Sequence[Basis]) -> np.ndarray:
    """The matrix that maps the free coefficients to those of `build_tensor_block`'s columns."""
    coefficients = margins[0].local_coefficients
    for basis in margins[1:]:
        inner = basis.local_coefficients
        product = np.einsum("aip,bjq->abijpq", coefficients, inner)
        coefficients = product.reshape(np.multiply(coefficients.shape, inner.shape))
    return coefficients.reshape(-1, coefficients.shape[-1])
