"""The `ResidualStructure` interface: the covariance σ²R of additive errors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.numerics.pytrees import AnyArray


class ResidualStructure(ABC):
    """R = LL'."""

    @abstractmethod
    def whiten(self, values: Array) -> Array:
        """L⁻¹v."""

    @abstractmethod
    def compute_logdet(self) -> Array:
        """log|R|."""

    @abstractmethod
    def sample(self, standard_normal: Array) -> Array:
        """Lz: errors with covariance R, from independent standard normal draws."""


@register_dataclass
@dataclass(frozen=True)
class IndependentResiduals(ResidualStructure):
    """R = diag(1/weights), with each row repeated `counts` times."""

    weights: AnyArray
    counts: AnyArray

    @classmethod
    def from_observations(cls, rows: Observations) -> "IndependentResiduals":
        return cls(rows.weights, rows.counts)

    def whiten(self, values: Array) -> Array:
        return jnp.sqrt(self.weights) * values

    def compute_logdet(self) -> Array:
        return -jnp.sum(self.counts * jnp.log(self.weights))

    def sample(self, standard_normal: Array) -> Array:
        return standard_normal / jnp.sqrt(self.weights)
