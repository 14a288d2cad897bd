"""The linear inequalities on the working coefficients that give smooths their shapes."""

from collections.abc import Sequence

import numpy as np

from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.formula.parser import SmoothTerm

# The order of the derivative that each constraint bounds, and its sign.
DERIVATIVES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}
CANCELLATION_TOLERANCE = 1e-10  # of a sum, relative to the sum of its terms' magnitudes


def build_constraint_matrix(terms: Sequence[SmoothTerm], spec: DesignSpec) -> np.ndarray | None:
    """K (m, spec.size), such that Kβ ≥ 0 implies every term's shape at all x; None without any."""
    blocks = []
    for index, term in enumerate(terms):
        if term.constraint is None:
            continue
        (order, sign), (basis,) = DERIVATIVES[term.constraint], spec.margins[index]
        components = [component for component in spec.components if component.term == index]
        if any(component.stop - component.start < basis.size - 1 for component in components):
            raise ValueError(
                f"{term.label} has constraint={term.constraint!r}, but another term already spans "
                f"part of it, such as a linear term in {term.variables[0]!r}. Remove that term."
            )
        derivative = basis.build_derivative_coefficients(order)
        by_level = spec.bases[index].reshape(len(components), basis.size, -1)
        block = sign * derivative @ by_level
        # Rounding error must not constrain an unpenalized function whose derivative is 0.
        is_zero = np.abs(block) < CANCELLATION_TOLERANCE * (np.abs(derivative) @ np.abs(by_level))
        columns = slice(components[0].start, components[-1].stop)
        block = np.where(is_zero & spec.unpenalized[columns], 0, block).reshape(-1, block.shape[2])
        blocks.append(np.pad(block, [(0, 0), (columns.start, spec.size - columns.stop)]))
    return np.vstack(blocks) if blocks else None
