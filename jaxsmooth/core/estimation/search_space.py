"""The coordinates in which λ and θ are searched, and the derivative of the optimum.

A coordinate v stands for λ = λ_upper/(eᵛ − 1). It is −log λ where the fit changes with λ, and a
variance near λ = ∞, so that Newton's method reaches a variance of 0 in one step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmooth.core.model.cross_products import Totals
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.derivatives import PyTree, attach_implicit_jvp
from jaxsmooth.core.numerics.linalg import invert_small
from jaxsmooth.core.numerics.optimization.global_search import minimize_globally
from jaxsmooth.core.numerics.optimization.newton import Box
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.random_effects.factors import RandomFactors

MIN_SEARCH_COORDINATE = 1e-7  # below this v, the criterion's curvature is rounding error
BOUNDARY_COORDINATE = 1e-10  # the v at which a fit on that bound is reported
LOG_LAM_MARGIN = 23.0  # how far below its range, in log λ, a penalty may go
SINGULAR_THETA = 1e-5  # a diagonal θ this small, relative to the noise, is on its bound
MIN_START_THETA = 0.05
MIN_CURVATURE = 1e-9  # a parameter in which the criterion has less curvature has no derivative


class FixedParameters(NamedTuple):
    """The parameters that the caller fixes. None means that they are selected."""

    log_lam: AnyArray = None
    theta: AnyArray = None  # in the working basis
    is_padding: AnyArray = None  # (J,): the last penalties, if they only pad the model's shape


class SelectedParameters(NamedTuple):
    params: AnyArray  # log λ, then θ
    is_free: Array  # which parameters were searched for, and are off their bounds
    is_infinite: Array  # which λ stand for infinity: a variance of 0
    is_on_boundary: Array


class SearchSpace(NamedTuple):
    """The free parameters, as coordinates x that do not depend on the data's units."""

    log_lam_upper: Array
    log_lam_lower: Array
    theta_unit: Array
    theta_sign_indices: Array
    fixed: FixedParameters
    margin: Array | float = LOG_LAM_MARGIN  # how far below `log_lam_lower` the search may go

    @classmethod
    def from_model(
        cls, model: WorkingModel, totals: Totals, fixed: FixedParameters
    ) -> "SearchSpace":
        n, total_weight, log_weights = lax.stop_gradient(totals)
        lower, upper = lax.stop_gradient(model.log_lam_range).T
        lower += log_weights / n + jnp.log(n)
        if fixed.log_lam is not None:
            # λ = 0 means the limit, which exists even where some columns have no data.
            log_lam = jnp.clip(fixed.log_lam, lower - LOG_LAM_MARGIN, upper + 200)
            fixed = fixed._replace(log_lam=log_lam)
        sign_indices = jnp.asarray(model.random.get_sign_indices(model.penalty_count))
        upper += jnp.log(total_weight)
        return cls(upper, lower, jnp.sqrt(n / total_weight), sign_indices, fixed)

    @property
    def penalty_count(self) -> int:
        return len(self.log_lam_upper)

    @property
    def lam_count(self) -> int:
        """How many λ are free."""
        return self.penalty_count if self.fixed.log_lam is None else 0

    @property
    def theta_count(self) -> int:
        """How many entries of θ are free."""
        return len(self.theta_sign_indices) if self.fixed.theta is None else 0

    @property
    def size(self) -> int:
        return self.lam_count + self.theta_count

    @property
    def is_diagonal_theta(self) -> Array:
        """Which free entries of θ are on a factor's diagonal."""
        return self.theta_sign_indices[: self.theta_count] == jnp.arange(self.theta_count)

    @property
    def reference_log_lam(self) -> Array | None:
        """The middle of the range of each free log λ, or at most 15 below its upper end."""
        half_range = (self.log_lam_upper - self.log_lam_lower) / 2
        return self.log_lam_upper - jnp.minimum(half_range, 15) if self.lam_count else None

    @property
    def box(self) -> Box:
        unbounded = jnp.full(self.theta_count, jnp.inf)
        upper = jnp.maximum(self.log_lam_upper - self.log_lam_lower + self.margin, 1)
        if self.fixed.is_padding is not None:
            upper = jnp.where(self.fixed.is_padding, MIN_SEARCH_COORDINATE, upper)
        return Box(
            jnp.concatenate([jnp.full(self.lam_count, MIN_SEARCH_COORDINATE), -unbounded]),
            jnp.concatenate([upper[: self.lam_count], unbounded]),
        )

    def to_parameters(self, x: Array) -> Array:
        log_lam, theta, _ = self.fixed
        if log_lam is None:
            log_lam = self.log_lam_upper - jnp.log(jnp.expm1(x[: self.lam_count]))
        if theta is None:
            theta = x[self.lam_count :] * self.theta_unit
        return jnp.concatenate([log_lam, theta])

    def to_search_coordinates(self, params: Array) -> Array:
        """A start near `params`, and off the bounds, which are stationary points."""
        log_lam, theta = params[: self.penalty_count], params[self.penalty_count :]
        v = jax.nn.softplus(self.log_lam_upper - log_lam)[: self.lam_count]
        theta = theta[: self.theta_count] / self.theta_unit
        is_small = self.is_diagonal_theta & (jnp.abs(theta) < MIN_START_THETA)
        return jnp.concatenate([jnp.maximum(v, 0.1), jnp.where(is_small, MIN_START_THETA, theta)])

    def build_grid(self, point_count: int) -> Array:
        """A path from the largest penalties to the smallest."""
        fractions = np.linspace(0, 1, point_count)[:, None]
        end = (jnp.maximum(self.log_lam_upper - self.log_lam_lower, 0) + 3)[: self.lam_count]
        v = MIN_SEARCH_COORDINATE + fractions * jnp.minimum(end, self.box.upper[: self.lam_count])
        theta = MIN_START_THETA * 400**fractions * self.is_diagonal_theta
        return jnp.concatenate([v, theta], axis=1)

    def search(
        self,
        criterion: Callable[[Array], Array],
        point_count: int,
        random: RandomFactors | None,
        **options: Any,
    ) -> tuple[Array, Array]:
        """The best x by `minimize_globally`, which takes the `options`, and whether it converged.

        With `random`, the search also restarts from covariances of rank 1.
        """
        if self.size == 0:
            return jnp.zeros(0), jnp.array(True)
        scanned_count = self.lam_count
        if random is not None and random.large_terms:
            scanned_count = min(scanned_count, random.smooth_penalty_count)
        elif random is not None and self.theta_count:
            restarts = random.build_restarts(self.penalty_count)
            padding = [(0, 0), (0, 0), (self.lam_count, 0)]
            options["restarts"] = np.pad(restarts, padding, constant_values=np.nan)
        optimum = minimize_globally(
            lambda x: criterion(self.to_parameters(x)),
            self.box,
            self.build_grid(point_count),
            scanned_count,
            has_padding=self.fixed.is_padding is not None,
            **options,
        )
        return optimum.x, optimum.converged

    def finalize_parameters(self, x: Array) -> SelectedParameters:
        """The parameters at x, with each factor's diagonal positive, or exactly 0."""
        (lower, upper), v, theta = self.box, x[: self.lam_count], x[self.lam_count :]
        is_interior, is_infinite = (x > lower) & (x < upper), v <= MIN_SEARCH_COORDINATE
        is_singular = (jnp.abs(theta) < SINGULAR_THETA) & self.is_diagonal_theta
        theta = jnp.where(theta[self.theta_sign_indices[: self.theta_count]] < 0, -theta, theta)
        v, theta = jnp.where(is_infinite, BOUNDARY_COORDINATE, v), jnp.where(is_singular, 0, theta)
        fixed_lams = jnp.zeros(self.penalty_count - self.lam_count, bool)
        free_thetas = jnp.full(len(self.theta_sign_indices), self.fixed.theta is None)
        return SelectedParameters(
            self.to_parameters(jnp.concatenate([v, theta])),
            jnp.concatenate([fixed_lams, is_interior[: self.lam_count], free_thetas]),
            jnp.concatenate([fixed_lams, is_infinite]),
            jnp.any(~is_interior & (lower < upper)) | jnp.any(is_singular),
        )

    def substitute_fixed_parameters(self, params: Array) -> Array:
        """`params`, with the fixed parameters, and so their derivatives, replacing their copies."""
        log_lam, theta, _ = self.fixed
        log_lam = params[: self.penalty_count] if log_lam is None else log_lam
        return jnp.concatenate([log_lam, params[self.penalty_count :] if theta is None else theta])

    def compute_step_units(self, params: Array) -> Array:
        """A typical step in each parameter."""
        theta = params[self.penalty_count :]
        theta_step = jnp.max(jnp.abs(theta), initial=0) + self.theta_unit
        return jnp.concatenate([jnp.ones(self.penalty_count), jnp.full(len(theta), theta_step)])


def attach_stationarity_jvp(
    equations: Callable[[Array, PyTree], Array],
    root: Array,
    is_free: Array,
    units: Array,
    inputs: PyTree,
) -> Array:
    """`root`, with each free entry moving so that its entry of `equations(·, inputs)` stays 0."""

    def compute_residuals(x: Array, arguments: tuple) -> Array:
        root, is_free, units, inputs = arguments
        return jnp.where(is_free, equations(x, inputs) * units, (x - root) / units)

    def solve_jacobian(x: Array, arguments: tuple, rhs: Array) -> Array:
        units = arguments[2]
        jacobian = jax.jacfwd(compute_residuals)(x, arguments) * units
        return units * (invert_small(jacobian, MIN_CURVATURE) @ rhs)

    arguments = (root, is_free, lax.stop_gradient(units), inputs)
    return attach_implicit_jvp(compute_residuals, solve_jacobian, root, arguments)
