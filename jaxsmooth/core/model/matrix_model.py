"""The public `Model`, and the working basis that it chooses for arbitrary matrices."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_pytree_node_class
from jax.typing import ArrayLike

from jaxsmooth.core.model.array_effects import (
    RandomEffect,
    TermShape,
    add_random_effects,
    read_random_effects,
    split_effects,
)
from jaxsmooth.core.model.builder import build_model
from jaxsmooth.core.model.penalties import MatrixPenalty, build_penalty_matrix
from jaxsmooth.core.model.spec import (
    ColumnSpec,
    ModelColumns,
    ModelSpec,
    RandomInput,
    RandomTermSpec,
)
from jaxsmooth.core.model.working_model import Reparameterization, WorkingModel
from jaxsmooth.core.numerics.linalg import compute_inverse_root, eigh, invert
from jaxsmooth.core.numerics.validation import as_float, use_standard_promotion

RANK_TOLERANCE = 1e-13  # an eigenvalue below this fraction of a penalty's norm counts as zero
# In log λ: collinear columns carry less information than their norms imply.
COLLINEARITY_MARGIN = 6.0


@register_pytree_node_class
class Model:
    """The model y ≈ design·coef with the penalty Σⱼ λⱼ·coef'·penalties[j]·coef.

    A model is a pytree, and is differentiable in the design, the penalties and the random terms'
    columns. `fit.model` is the model of a formula, with its random effects and offset.

    Args:
        design: The design matrix, (n, p).
        penalties: A sequence of J positive semi-definite (p, p) matrices, or one such matrix.
        random: A `RandomEffect` or a list of them. A term with one column adds the entry
            log(σ²/variance) to `log_lam`, and one with several adds entries to `theta`.

    Example:
        >>> labels = np.repeat(["a", "b", "c"], 2)
        >>> Model(jnp.ones((6, 1)), random=RandomEffect(labels)).penalties.shape
        (1, 1, 1)
    """

    random_terms: tuple[RandomTermSpec, ...] = ()  # empty for the model of a formula

    @use_standard_promotion()
    def __init__(
        self,
        design: ArrayLike,
        penalties: ArrayLike | Sequence[ArrayLike] = (),
        random: RandomEffect | Sequence[RandomEffect] = (),
    ) -> None:
        matrix = as_float(design)
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise ValueError(f"design must be a non-empty (n, p) matrix; got shape {matrix.shape}")
        p = matrix.shape[1]
        stacked = as_float(penalties)  # type: ignore[arg-type]
        if stacked.size and (stacked.ndim not in (2, 3) or stacked.shape[-2:] != (p, p)):
            raise ValueError(f"each penalty must have shape ({p}, {p}); got {stacked.shape}")
        randoms, shapes = read_random_effects(random, len(matrix))
        self.working, self.random_terms = _build_matrix_model(
            matrix, stacked.reshape(-1, p, p), randoms, shapes
        )

    @classmethod
    def from_working_model(cls, working: WorkingModel) -> Model:
        model = object.__new__(cls)
        model.working = working
        return model

    @property
    def design(self) -> Array:
        """`fixed_design`, with a warning if the model also has random effects."""
        if self.working.has_random_effects:
            warnings.warn(
                "model.design omits this model's random effects, so a Model built from it has "
                "none. Pass this model itself to core.solve, or build one with "
                "core.Model(model.fixed_design, random=core.RandomEffect(labels, columns)).",
                stacklevel=2,
            )
        return self.fixed_design

    @property
    @use_standard_promotion()
    def fixed_design(self) -> Array:
        """The columns that `coef` multiplies, (n, c). Random effects are not among them."""
        return as_float(self.working.design.multiply(self.working.reparameterization.from_coef))

    @property
    @use_standard_promotion()
    def penalties(self) -> Array:
        """The penalty on `coef` that each λ multiplies, (J, c, c); 0 for a random effect's λ."""
        working = self.working
        from_coef = as_float(working.reparameterization.from_coef)
        build_matrix = partial(build_penalty_matrix, working.penalty)
        return from_coef.T @ jax.vmap(build_matrix)(jnp.eye(working.penalty_count)) @ from_coef

    @use_standard_promotion()
    def compute_random_effects(self, solution: Any) -> list[Array]:
        """Compute the predicted effects of the terms that were passed as `random`.

        Args:
            solution: The `Solution` of this model.

        Returns:
            An array (levels, q) for each term.
        """
        if self.working.has_random_effects and not self.random_terms:
            raise ValueError("This model is a formula's. Its random effects are in fit.blup()")
        coefs = solution.working.solution.coefs
        effects = split_effects(self.random_terms, coefs, len(solution.coef))
        return [jnp.where(jnp.isnan(solution.edf), jnp.nan, values) for values in effects]

    def tree_flatten(self) -> tuple[tuple, None]:
        return (self.working, self.random_terms), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Model:
        model = cls.from_working_model(children[0])
        model.random_terms = children[1]
        return model


@partial(jax.jit, static_argnames="shapes")
def _build_matrix_model(
    design: Array, penalties: Array, randoms: tuple[RandomInput, ...], shapes: tuple[TermShape, ...]
) -> tuple[WorkingModel, tuple[RandomTermSpec, ...]]:
    """Choose a working basis for any matrices. The basis is a constant to differentiation."""
    penalties = (penalties + penalties.mT) / 2
    constant_design, constant_penalties = lax.stop_gradient((design, penalties))
    norms = jnp.sqrt(jnp.sum(constant_penalties**2, axis=(1, 2), keepdims=True)) + 1e-300
    # Unequal weights separate the eigenvectors of penalties with equal eigenvalues.
    weights = np.sqrt(np.arange(2, len(penalties) + 2))[:, None, None] / norms
    rotation = eigh(jnp.sum(weights * constant_penalties, axis=0))[1]
    rotated = rotation.T @ constant_penalties @ rotation
    diagonals = jnp.abs(jnp.diagonal(rotated, axis1=1, axis2=2))
    support = diagonals > RANK_TOLERANCE * norms[:, 0]
    penalized = support.any(axis=0).astype(float)
    null = jnp.diag(1 - penalized)
    whitening, unwhitening, log_volume = _compute_whitening(constant_design @ rotation, penalized)
    basis = rotation @ whitening
    columns = design @ basis

    # Rounding errors outside a penalty's support would grow with λ. Its derivatives there are kept.
    masked = jnp.where(support[:, :, None] & support[:, None, :], rotated, 0)
    matrices = masked + basis.T @ (penalties - constant_penalties) @ basis

    # A perturbation of the penalties can rotate their null space, on which the likelihoods depend.
    penalized_rows = penalized[:, None] * jnp.sum(weights * matrices, axis=0)
    perturbation = invert(penalized_rows * penalized + null).inverse @ penalized_rows @ null
    null_space = basis @ (null - perturbation) @ unwhitening @ null
    null_gram = invert(null_space.T @ null_space + jnp.diag(penalized))
    functionals = basis.T @ null_space @ null_gram.inverse @ unwhitening.T @ null

    from_coef, empty = unwhitening @ rotation.T, jnp.zeros((0, 0))
    spec = ModelSpec(
        ColumnSpec(),
        MatrixPenalty(matrices),
        _compute_log_lam_range(lax.stop_gradient(columns), diagonals, support),
        null,
        functionals,
        Reparameterization(basis, from_coef, empty, empty, log_volume - null_gram.logdet, True),
    )
    if randoms:
        spec = add_random_effects(spec, randoms, shapes)
    return build_model(spec, ModelColumns(columns, (), randoms)), spec.columns.random_terms


def _compute_whitening(columns: Array, penalized: Array) -> tuple[Array, Array, Array]:
    """Make the unpenalized columns orthonormal, and the others orthogonal to them.

    Returns that change of basis, its inverse, and the log-determinant of the unpenalized moments.
    """
    unpenalized = 1 - penalized
    moments = unpenalized[:, None] * (columns.T @ columns) / len(columns)
    jitter = 1e-13 * jnp.diag(moments) + 1e-100
    null_moments = moments * unpenalized + jnp.diag(jitter + penalized)
    log_volume, root = compute_inverse_root(null_moments)
    projection = root @ moments @ jnp.diag(penalized)
    return root.T - root.T @ projection, root @ null_moments + projection, log_volume


def _compute_log_lam_range(columns: Array, diagonals: Array, support: Array) -> Array:
    squares = jnp.mean(columns**2, axis=0)
    largest = jnp.max(support * squares, axis=1, keepdims=True)
    squares = jnp.maximum(squares, 1e-12 * largest + 1e-100)
    ratios = jnp.log(squares / jnp.where(support, diagonals, 1))
    upper = jax.nn.logsumexp(ratios, axis=1, where=support)
    lower = jnp.min(ratios, axis=1, where=support, initial=jnp.inf) - COLLINEARITY_MARGIN
    return jnp.where(support.any(axis=1)[:, None], jnp.stack([lower, upper], axis=1), 0)
