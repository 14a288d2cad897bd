"""Variance components: each penalty and random term as standard deviations and correlations."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jax.tree_util import register_static

from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.base import CovarianceStructure
from jaxsmooth.core.random_effects.scalar import ScalarCovariance
from jaxsmooth.fitting.model_builder import ModelBuilder


@register_static
@dataclass(frozen=True)
class VarianceComponents:
    """The smooths' penalties, then the random terms in the formula's order, then the errors."""

    # Group, name, and "sd" or "corr". Fits that differ only in labels share a compiled program.
    labels: tuple[tuple[str, str, str], ...] = field(compare=False)
    structures: tuple[CovarianceStructure, ...]
    has_residual: bool
    has_autocorrelation: bool

    @classmethod
    def from_builder(cls, builder: ModelBuilder, has_residual: bool) -> "VarianceComponents":
        labels = [(name, "", "sd") for name in builder.spec.lam_names]
        structures: list[CovarianceStructure] = [ScalarCovariance(1, j) for j in range(len(labels))]
        for term in builder.random.terms:
            names, pairs = term.deviation_names, term.structure.get_pairs()
            labels += [(term.group, name, "sd") for name in names]
            labels += [(term.group, f"{names[i]}, {names[j]}", "corr") for i, j in pairs]
            structures.append(term.structure)
        labels += [("Residual", "", "sd")] * has_residual
        if builder.series is not None:
            labels.append(("Residual", f"lag {builder.series.describe_step()}", "corr"))
        return cls(tuple(labels), tuple(structures), has_residual, builder.series is not None)

    @property
    def names(self) -> list[str]:
        return [
            f"{kind}({group}: {name})" if name else f"{kind}({group})"
            for group, name, kind in self.labels
        ]

    @property
    def pairs(self) -> list[list[int]]:
        """For each correlation, the indices of its two standard deviations; else an empty list."""
        pairs: list[list[int]] = []
        for structure in self.structures:
            first = len(pairs)
            pairs += [[] for _ in range(structure.deviation_count)]
            pairs += [[first + i, first + j] for i, j in structure.get_pairs()]
        return pairs + [[]] * self.has_residual + [[len(pairs)] * 2] * self.has_autocorrelation

    def build_frame(self, **columns: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(list(self.labels), columns=["group", "name", "kind"]).assign(**columns)

    def compute_covariances(self, values: np.ndarray) -> np.ndarray:
        """Variances for the standard deviations among `values`, and covariances for the rest."""
        pairs = zip(values, self.pairs, strict=True)
        return np.array([value * (values[pair].prod() if pair else value) for value, pair in pairs])

    def compute_values(self, entries: AnyArray, sigma: AnyArray, residual: AnyArray) -> AnyArray:
        """The components, from `compute_factor_entries`, σ and atanh ρ. NumPy or JAX."""
        xp = entries.__array_namespace__()
        parts = [structure.compute_components(entries, sigma) for structure in self.structures]
        parts += [xp.reshape(sigma, 1)] * self.has_residual
        if residual is not None:
            parts.append(xp.reshape(xp.tanh(residual), 1))
        return xp.concatenate([xp.zeros(0), *parts])


def compute_factor_entries(params: AnyArray, is_infinite: AnyArray, to_theta: AnyArray) -> AnyArray:
    """Each λ^(−½), exactly 0 where λ `is_infinite`, and then θ in the data's units."""
    xp, penalty_count = params.__array_namespace__(), len(is_infinite)
    scalars = xp.where(is_infinite, 0, xp.exp(-params[:penalty_count] / 2))
    return xp.concatenate([scalars, to_theta @ params[penalty_count:]])
