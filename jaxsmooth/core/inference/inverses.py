"""Forms of A⁻¹ on the parametric and smooth columns, with what the smooths' tests need of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxsmooth.core.design.design_matrix import Gram
from jaxsmooth.core.factorizations.base import FactorizationRequest
from jaxsmooth.core.factorizations.spectral import SpectralFactorization
from jaxsmooth.core.inference.covariance import Posterior
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.namespaces import (
    compute_whitening_matrix,
    decompose_symmetric,
    get_namespace,
)
from jaxsmooth.core.numerics.pytrees import AnyArray

MAX_REFERENCE_DISTANCE = 15.0  # of the reference log λ from the upper end of its range


class Inverse(ABC):
    """A = C'WC + S, where S is diagonal on the first p columns. `columns` may be padded with −1."""

    @abstractmethod
    def to_posterior(self) -> Posterior: ...

    @abstractmethod
    def multiply(self, targets: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Two matrices whose product L·R' is T·A⁻¹·T', for `targets` T on the leading columns."""

    @abstractmethod
    def compute_degrees_of_freedom(self, columns: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The share of `columns` in tr F and in tr(2F − F²), with F = A⁻¹C'WC."""

    @abstractmethod
    def decompose_curve(self, columns: AnyArray, coefs: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The principal components of a smooth's weighted values, in descending order.

        Returns their variances, and their squared ratios to their standard deviations, at scale 1.
        """

    def compute_variances(self, targets: AnyArray) -> AnyArray:
        left, right = self.multiply(targets)
        return (left * right).sum(axis=1)


@dataclass(frozen=True, eq=False)
class DenseInverse(Inverse):
    """Any model. It runs in NumPy or JAX."""

    posterior: Posterior
    penalty: AnyArray  # (p,)
    random_shrinkage: AnyArray = 0.0  # see `Sensitivity`

    @property
    def matrix(self) -> AnyArray:
        return self.posterior.inverse.dense[: len(self.penalty), : len(self.penalty)]

    def to_posterior(self) -> Posterior:
        return self.posterior

    def multiply(self, targets: AnyArray) -> tuple[AnyArray, AnyArray]:
        size = targets.shape[1]
        return targets @ self.matrix[:size, :size], targets

    def compute_degrees_of_freedom(self, columns: AnyArray) -> tuple[AnyArray, AnyArray]:
        edf = 1 - self.penalty * self.matrix.diagonal()
        ref_df = 1 - self.penalty * (self.matrix**2 @ self.penalty + self.random_shrinkage)
        return edf[columns] @ (columns >= 0), ref_df[columns] @ (columns >= 0)

    def decompose_curve(self, columns: AnyArray, coefs: AnyArray) -> tuple[AnyArray, AnyArray]:
        covariance, whitening = whiten_block(self.matrix, columns)
        root = whitening @ covariance
        gram = get_block(self.posterior.gram, columns)
        variances, vectors = decompose_symmetric(root @ gram @ root.T)
        return variances[::-1], (whitening @ (coefs[columns] * (columns >= 0)) @ vectors)[::-1] ** 2


@dataclass(frozen=True, eq=False)
class SpectralInverse(Inverse):
    """An intercept and one smooth that is orthogonal to it.

    A batch of responses then shares the eigenvectors V, and a fit's inference costs O(p²). It is
    differentiable in λ, but not in the design or the weights.
    """

    factor: SpectralFactorization
    penalty: Array  # (p,), at the factorization's reference λ
    diagonal: Array  # of V'AV

    @classmethod
    def from_model(cls, model: WorkingModel, weights: Array, log_lam: Array) -> "SpectralInverse":
        model, weights = lax.stop_gradient((model, weights))
        lower, upper = (model.log_lam_range + jnp.log(jnp.sum(weights))).T
        reference = upper - jnp.minimum((upper - lower) / 2, MAX_REFERENCE_DISTANCE)
        request = FactorizationRequest(reference_log_lam=reference)
        factor = SpectralFactorization.prepare(model, weights, request)[0]
        diagonal = 1 - factor.eigenvalues + factor.eigenvalues * jnp.exp(log_lam - reference)
        return cls(factor, model.penalty.compute_total(jnp.exp(reference))[1], diagonal)

    @property
    def _shrinkage(self) -> Array:
        """The eigenvalues of F in descending order, without the intercept's."""
        return ((1 - self.factor.eigenvalues) / self.diagonal)[1:]

    def to_posterior(self) -> Posterior:
        vectors = self.factor.eigenvectors
        return Posterior(self.factor.products.gram.dense, Gram(vectors / self.diagonal @ vectors.T))

    def multiply(self, targets: AnyArray) -> tuple[AnyArray, AnyArray]:
        rotated = targets @ self.factor.eigenvectors[: targets.shape[1]]
        return rotated / self.diagonal, rotated

    def compute_variances(self, targets: AnyArray) -> AnyArray:
        return self.multiply(targets)[1] ** 2 @ (1 / self.diagonal)

    def compute_degrees_of_freedom(self, columns: AnyArray) -> tuple[AnyArray, AnyArray]:
        return jnp.sum(self._shrinkage), jnp.sum(self._shrinkage * (2 - self._shrinkage))

    def decompose_curve(self, columns: AnyArray, coefs: AnyArray) -> tuple[AnyArray, AnyArray]:
        factor = self.factor
        to_rotated = (factor.products.gram.dense + jnp.diag(self.penalty)) @ factor.eigenvectors
        squares = (coefs[1:] @ to_rotated[1:]) ** 2 * self.diagonal
        # V mixes the intercept with the other unpenalized columns, whose components are tied.
        is_unpenalized = factor.eigenvalues == 0
        tied = squares @ is_unpenalized / jnp.maximum(jnp.sum(is_unpenalized) - 1, 1)
        return self._shrinkage, jnp.where(is_unpenalized, tied, squares)[1:]


def get_block(matrix: AnyArray, columns: AnyArray) -> AnyArray:
    """The rows and columns of `matrix` at `columns`, and 0 at the padding."""
    is_present = columns >= 0
    return matrix[columns[:, None], columns] * (is_present & is_present[:, None])


def whiten_block(matrix: AnyArray, columns: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The block of `matrix` at `columns`, with 1 at the padding, and its whitening matrix."""
    block = get_block(matrix, columns) + get_namespace(matrix).diag(1.0 * (columns < 0))
    return block, compute_whitening_matrix(block)
