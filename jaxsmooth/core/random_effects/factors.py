"""The relative covariance factor Λ of all of a model's random terms."""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import CovarianceStructure, SparseFactor, stack_factors

# Standard deviations relative to the noise. The best of each column is a restart.
RESTART_SIZES = np.array([[0.7, 4], [1.5, 10]])


class DenseTerm(NamedTuple):
    """A term whose effects are ordinary columns, level by level."""

    first_column: int
    level_count: int
    structure: CovarianceStructure


@dataclass(frozen=True)
class RandomFactors:
    """The model's parameters are log λ for each penalty, scalar terms included, and then θ."""

    groups: tuple[CovarianceStructure, ...] = ()  # the terms of the largest grouping factor
    dense_terms: tuple[DenseTerm, ...] = ()  # the other terms that have θ
    # The terms outside `groups`, which are the design's last blocks, if they have many levels. Each
    # trial is then costly and the likelihood has one maximum, so the search for them is local.
    large_terms: tuple[CovarianceStructure, ...] = ()
    # A scalar term with a known covariance and most of the columns, in a model without `groups`.
    diagonal_term: DenseTerm | None = None

    @property
    def smooth_penalty_count(self) -> int:
        """The number of the smooths' λ, in a model that has `large_terms`."""
        return min(structure.first_index for structure in (*self.groups, *self.large_terms))

    @property
    def theta_structures(self) -> list[CovarianceStructure]:
        """The terms that have θ, in the order of their parameters."""
        structures = [*self.groups, *(term.structure for term in self.dense_terms)]
        return sorted((s for s in structures if not s.is_penalty), key=lambda s: s.first_index)

    @property
    def theta_count(self) -> int:
        return sum(structure.parameter_count for structure in self.theta_structures)

    def compute_entries(self, params: AnyArray) -> AnyArray:
        """The factor entries: λ^(−½) for each penalty, and then θ."""
        xp, penalty_count = params.__array_namespace__(), len(params) - self.theta_count
        return xp.concatenate([xp.exp(-params[:penalty_count] / 2), params[penalty_count:]])

    def build_group_factor(self, params: Array) -> SparseFactor:
        """The block-diagonal Λ of one level of the largest grouping factor."""
        entries = self.compute_entries(params)
        return stack_factors(structure.build_sparse_factor(entries) for structure in self.groups)

    def apply_group_factor(self, params: Array, values: Array) -> Array:
        """Λ times each row of `values` (groups, effects)."""
        factor, indices = self.build_group_factor(params), range(values.shape[1])
        columns = [sum(factor.get((i, j), 0) * values[:, j] for j in range(i + 1)) for i in indices]
        return jnp.stack(columns, axis=1)

    def apply_factor(
        self,
        params: Array,
        values: Array,
        transposed: bool = False,
        retained_columns: np.ndarray | None = None,
    ) -> Array:
        """Λ, or Λ', times values whose first axis runs over the ordinary or retained columns."""
        for first_column, level_count, structure in self.dense_terms:
            if retained_columns is not None:
                if first_column not in retained_columns:
                    continue
                first_column = int(np.searchsorted(retained_columns, first_column))
            factor = structure.build_factor(self.compute_entries(params))
            columns = slice(first_column, first_column + level_count * structure.size)
            by_level = values[columns].reshape(level_count, structure.size, -1)
            scaled = (factor.T if transposed else factor) @ by_level
            values = values.at[columns].set(scaled.reshape(values[columns].shape))
        return values

    def get_sign_indices(self, penalty_count: int) -> np.ndarray:
        """For each entry of θ, the index in θ of the entry whose sign it flips with."""
        indices = [structure.get_sign_indices() for structure in self.theta_structures]
        return np.concatenate([np.zeros(0, int), *indices]) - penalty_count

    def build_restarts(self, penalty_count: int) -> np.ndarray:
        """Values of θ at which one term's covariance has about rank 1: (sizes, paths, θ).

        With unequal groups the likelihood can have a local maximum near each. The entries of the
        other terms are NaN.
        """
        directions = []
        for structure in self.theta_structures:
            identity = np.eye(structure.size)
            diagonals = [a + sign * b for a, b in combinations(identity, 2) for sign in (1, -1)]
            for vector in [*identity, *diagonals]:
                covariance = np.outer(vector, vector) / (vector @ vector) + 0.01 * identity
                entries = np.full(penalty_count + self.theta_count, np.nan)
                entries[structure.indices] = structure.initialize_parameters(covariance)
                directions.append(entries[penalty_count:])
        restarts = RESTART_SIZES[:, :, None, None] * np.array(directions)
        return restarts.reshape(len(RESTART_SIZES), -1, self.theta_count)

    def compute_scaling_direction(self, params: Array) -> Array:
        """The direction in which the parameters move to multiply the whole penalty by eᵗ."""
        is_theta = np.arange(len(params)) >= len(params) - self.theta_count
        return jnp.where(is_theta, -params / 2, 1)
