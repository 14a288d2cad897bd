"""A fit as a linear function of its response."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsmooth.batch.sizes import iterate_blocks


@dataclass(frozen=True, eq=False)
class Linearization:
    """A fit as the linear estimator β̂ = L'y, on rows multiplied by √weight.

    `get_rows(indices)` returns those rows of the design X and of L = V⁻¹XA⁻¹, each (rows, p). V is
    the covariance of y given β, and A⁻¹ = root·root' is the posterior covariance of β.
    """

    row_count: int
    root: np.ndarray
    get_rows: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

    @cached_property
    def leverage(self) -> np.ndarray:
        """The diagonal of XL'."""
        indices = np.arange(self.row_count)
        parts = (
            self.get_rows(indices[part]) for part in iterate_blocks(self.row_count, len(self.root))
        )
        return np.concatenate([np.einsum("ij,ij->i", *rows) for rows in parts]).clip(0, 1)
