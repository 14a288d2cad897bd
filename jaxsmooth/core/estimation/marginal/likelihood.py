"""The `MarginalLikelihood` interface: the likelihood of the fixed effects and the variances."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.laplace import LikelihoodData
from jaxsmooth.core.estimation.marginal.quadrature import Quadrature
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.derivatives import attach_implicit_jvp
from jaxsmooth.core.numerics.pytrees import static

# On the squared Newton decrement of a mode. The final step is still taken, which squares the error.
EXACT_MODE_TOLERANCE = 1e-12
MAX_MODE_STEPS = 100

Mode = Any  # the random effects' conditional mode, as a pytree that each implementation defines


class MarginalParameters(NamedTuple):
    fixed_effects: Array  # (M,): the coefficients that `null_selector` selects
    params: Array  # log λ, then θ
    dispersion: Array


class ModeExpansion(NamedTuple):
    """The integral over the random effects, approximated around some value of the mode."""

    value: Array  # minus the log-likelihood, less `compute_constant`
    residual: Mode  # 0 at the true mode
    jacobian: Any  # of `residual` in the mode, for `solve_jacobian`


@dataclass(frozen=True)
class MarginalLikelihood(ABC):
    """The data of a model whose penalized columns are all random effects. Subclasses are pytrees.

    The random effects have the covariance scale·ΛΛ', with a scale of 1 unless the family has one.
    """

    family: Family
    model: WorkingModel
    rows: Observations
    fixed_columns: Array  # (n, M)
    # Whether only first derivatives in the parameters are needed, which saves time.
    in_search: bool = static(default=False)

    def __init_subclass__(cls) -> None:
        register_dataclass(cls, ["family", "model", "rows", "fixed_columns"], ["in_search"])

    @abstractmethod
    def initialize_mode(self, params: Array, coefs: Coefficients | None = None) -> Mode:
        """The random effects of `coefs`, or 0."""

    @abstractmethod
    def solve_mode(
        self, parameters: MarginalParameters, start: Mode, tolerance: float
    ) -> tuple[Mode, Array]:
        """The mode, and the last step's decrement, which is infinite after a failure.

        The decrement bounds the error that the mode causes in the objective. Not differentiable.
        """

    @abstractmethod
    def compute_effects(self, params: Array, mode: Mode) -> Coefficients:
        """The random effects, with 0 for the fixed ones."""

    @abstractmethod
    def expand_at_mode(
        self, parameters: MarginalParameters, mode: Mode, quadrature: Quadrature | None
    ) -> ModeExpansion: ...

    @abstractmethod
    def solve_jacobian(self, jacobian: Any, rhs: Mode) -> Mode:
        """The inverse of `ModeExpansion.jacobian`, which is symmetric, times `rhs`."""

    def attach_mode_jvp(self, parameters: MarginalParameters, mode: Mode) -> Mode:
        """`mode`, with the derivatives of a mode that follows the parameters and the data."""
        return attach_implicit_jvp(_compute_residual, _solve_jacobian, mode, (self, parameters))

    def recover_mode(self, parameters: MarginalParameters, coefs: Coefficients) -> Mode:
        """The mode near the random effects of `coefs`, as a constant to differentiation."""
        constant, parameters, coefs = lax.stop_gradient((self, parameters, coefs))
        start = constant.initialize_mode(parameters.params, coefs)
        constant = replace(constant, in_search=True)
        return constant.solve_mode(parameters, start, EXACT_MODE_TOLERANCE)[0]

    def compute_constant(self, dispersion: Array) -> Array:
        """The terms of minus the log-likelihood that `Family.compute_loss` omits."""
        saturated = self.rows.total_weights @ self.family.compute_saturated_loss(
            self.rows.y, dispersion
        )
        saturated_loglik = self.build_data(dispersion).compute_saturated_loglik()
        return -saturated_loglik - saturated / self.get_scale(dispersion)

    def compute_objective(
        self, parameters: MarginalParameters, mode: Mode, quadrature: Quadrature | None
    ) -> Array:
        """Minus the log-likelihood, without the terms that depend on no parameter."""
        mode = self.attach_mode_jvp(parameters, mode)
        return self._expand_objective(parameters, mode, quadrature).value

    def compute_value_and_gradient(
        self,
        to_parameters: Callable[[Array], MarginalParameters],
        x: Array,
        mode: Mode,
        quadrature: Quadrature | None,
    ) -> tuple[Array, Array]:
        """`compute_objective` and its gradient in x, by the adjoint method on one expansion."""

        def expand(x: Array, mode: Mode) -> tuple[Any, Any]:
            value, residual, jacobian = self._expand_objective(to_parameters(x), mode, quadrature)
            return (value, residual), jacobian

        outputs, pullback, jacobian = jax.vjp(expand, x, mode, has_aux=True)
        pullback = jax.jit(pullback)  # traced once
        per_mode = pullback((jnp.ones(()), jax.tree.map(jnp.zeros_like, mode)))[1]
        adjoint = jax.tree.map(lax.neg, self.solve_jacobian(jacobian, per_mode))
        return outputs[0], pullback((jnp.ones(()), adjoint))[0]

    def to_loglik(self, objective: Array) -> Array:
        """The log-likelihood, from a value of `compute_objective`."""
        if self.family.dispersion is None:
            return -objective - self.compute_constant(jnp.ones(()))
        return -objective

    def build_data(self, dispersion: Array) -> LikelihoodData:
        return LikelihoodData(self.family, self.model, self.rows, dispersion)

    def get_scale(self, dispersion: Array) -> Array | float:
        return dispersion if self.family.has_scale else 1.0

    def compute_coefficients(self, parameters: MarginalParameters, mode: Mode) -> Coefficients:
        effects = self.compute_effects(parameters.params, mode)
        fixed_effects = self.model.null_selector @ parameters.fixed_effects
        return effects._replace(dense=effects.dense + fixed_effects)

    def compute_expected_weights(self, data: LikelihoodData, eta: Array) -> Array | None:
        """The weights in Laplace's determinant, as in glmer; None for the observed curvature."""
        if self.family.is_canonical or not self.family.has_expected_curvature:
            return None
        return data.compute_fisher_weights(eta)

    def _expand_objective(
        self, parameters: MarginalParameters, mode: Mode, quadrature: Quadrature | None
    ) -> ModeExpansion:
        expansion = self.expand_at_mode(parameters, mode, quadrature)
        if self.family.dispersion is None:
            return expansion
        return expansion._replace(
            value=expansion.value + self.compute_constant(parameters.dispersion)
        )


def _compute_residual(mode: Mode, inputs: tuple[MarginalLikelihood, MarginalParameters]) -> Mode:
    likelihood, parameters = inputs
    return likelihood.expand_at_mode(parameters, mode, None).residual


def _solve_jacobian(
    mode: Mode, inputs: tuple[MarginalLikelihood, MarginalParameters], rhs: Mode
) -> Mode:
    likelihood, parameters = inputs
    return likelihood.solve_jacobian(
        likelihood.expand_at_mode(parameters, mode, None).jacobian, rhs
    )
