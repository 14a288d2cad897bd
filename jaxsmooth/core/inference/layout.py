"""What inference needs to know of a formula's terms, without labels or rows."""

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.random_effects.base import CovarianceStructure

MIN_PADDED_WIDTH = 16


@register_dataclass
@dataclass(frozen=True, eq=False)
class TermLayout:
    """For the first p working columns, which include the parametric and smooth ones.

    Attributes:
        column_mask: (p,): 1 for the parametric and smooth columns, and 0 for padding.
        diagonals: (J, p): the smooths' penalties, whose log λ are the first J parameters.
        smooth_columns: (S, width): the column indices of each smooth component, padded with −1.
        nullity: The number of unpenalized columns.
        level_counts: (R,): the number of levels of each random term.
        structures: The covariance structure of each random term.
        uses_variance_test: For each smooth component, whether it gets the test for random effects.
        known_count: The number of leading parameters that the degrees of freedom treat as known.
    """

    column_mask: AnyArray
    diagonals: AnyArray
    smooth_columns: AnyArray
    nullity: AnyArray
    level_counts: AnyArray
    structures: tuple[CovarianceStructure, ...] = static()
    uses_variance_test: tuple[bool, ...] = static()
    known_count: int = static()

    @property
    def size(self) -> int:
        return len(self.column_mask)

    def pad(self, size: int) -> "TermLayout":
        """The layout on `size` columns, with the components' width rounded up to share programs."""
        padding, width = (0, size - self.size), self.smooth_columns.shape[1]
        padded_width = min(size, 1 << (max(width, MIN_PADDED_WIDTH) - 1).bit_length())
        return replace(
            self,
            column_mask=np.pad(self.column_mask, padding),
            diagonals=np.pad(self.diagonals, [(0, 0), padding]),
            smooth_columns=np.pad(
                self.smooth_columns, [(0, 0), (0, padded_width - width)], constant_values=-1
            ),
        )
