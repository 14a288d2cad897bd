"""The `Family` interface. Its default methods serve a family given by a log-likelihood alone."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_pytree_node_class

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.families.links import LINKS, Link
from jaxsmooth.core.numerics.pytrees import AnyArray
from jaxsmooth.core.numerics.validation import check_choice

LOG_DISPERSION_GRID = np.arange(-30.0, 31.0)  # relative to the starting value


class LossKind(enum.Enum):
    """Which solver minimizes a family's loss."""

    QUADRATIC = enum.auto()  # one factorization, and no inner loop
    ROBUST = enum.auto()  # an M-estimate, solved together with its scale
    LIKELIHOOD = enum.auto()  # penalized IRLS, with the Laplace approximation
    CALIBRATED = enum.auto()  # the same, on a loss whose smoothing and scale a pilot fit selects


class QuadraticLoss(NamedTuple):
    """Each row's weighted loss near η: loss − score·Δ + weights·Δ²/2."""

    loss: Array
    score: Array
    weights: Array


@register_pytree_node_class
@dataclass(frozen=True)
class Family:
    """A response distribution, from the log-likelihood of one row. JAX supplies its derivatives.

    Args:
        log_likelihood: An elementwise JAX function of `(y, mean)`, or of `(y, mean, dispersion)`
            if `dispersion` is given. Weights multiply it.
        link: A link's name, or a `Link`.
        dispersion: A positive starting value for one more parameter, which is estimated with λ.
        name: The name that summaries show.

    >>> geometric = Family(lambda y, mean: y * jnp.log(mean) - (y + 1) * jnp.log1p(mean), "log")
    """

    log_likelihood: Callable[..., Array] | None
    link: Link | str = "identity"
    dispersion: float | None = None
    name: str = "custom"

    predictor_count: ClassVar[int] = 1  # linear predictors for each row
    loss_kind: ClassVar[LossKind] = LossKind.LIKELIHOOD
    links: ClassVar[tuple[str, ...]] = tuple(LINKS)  # the allowed names
    canonical_link: ClassVar[str] = ""  # under which the curvature does not depend on y
    # The links that reach an end of the mean's range at a finite η, and the response at that end.
    constrained_links: ClassVar[tuple[str, ...]] = ()
    edge_response: ClassVar[float | None] = None
    response_range: ClassVar[str] = "finite"  # for error messages
    has_scale: ClassVar[bool] = False  # the dispersion divides the deviance, as a variance does
    has_likelihood: ClassVar[bool] = True
    has_sampler: ClassVar[bool] = True  # False if the family defines no distribution
    has_shape: ClassVar[bool] = False  # see `ShapeFamily`
    has_expected_curvature: ClassVar[bool] = False  # `compute_fisher_weights` is exact for each row
    has_additive_errors: ClassVar[bool] = False  # y − μ has one distribution, up to the weights
    is_location_family: ClassVar[bool] = False  # the loss depends only on y − η
    weights_are_trials: ClassVar[bool] = False
    counts_act_as_weights: ClassVar[bool] = False  # counts that sum to n give the weighted fit
    sigma_label: ClassVar[str] = "sigma"
    leaf_fields: ClassVar[tuple[str, ...]] = ()  # traced, so a new value compiles nothing

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple, Any]:
        leaves = tuple(getattr(self, name) for name in self.leaf_fields)
        return leaves, replace(self, **dict.fromkeys(self.leaf_fields)) if leaves else self  # type: ignore[arg-type]

    @classmethod
    def tree_unflatten(cls, static: Any, children: tuple) -> Self:
        leaves = dict(zip(cls.leaf_fields, children, strict=True))
        return replace(static, **leaves) if leaves else static

    @property
    def link_function(self) -> Link:
        if isinstance(self.link, Link):
            return self.link
        check_choice("link", self.link, self.links)
        return LINKS[self.link]

    @property
    def methods(self) -> tuple[str, ...]:
        """The criteria that can select λ."""
        has_gcv = (self.has_scale and not self.has_shape) or self.dispersion is None
        return ("reml", "ml") + ("gcv",) * has_gcv + ("loocv",) * self.has_additive_errors

    @property
    def is_canonical(self) -> bool:
        return self.link == self.canonical_link

    @property
    def can_leave_range(self) -> bool:
        """Whether a finite η can give an impossible mean."""
        return self.link in self.constrained_links

    @property
    def needs_barrier(self) -> bool:
        """Whether the maximum likelihood can lie on the boundary of the mean's range."""
        return self.can_leave_range and self.edge_response is not None

    @property
    def can_separate(self) -> bool:
        """Whether the maximum likelihood can lie at an infinite η."""
        return not self.has_scale and self.link != "identity"

    @property
    def uses_pseudo_data(self) -> bool:
        """Whether reports evaluate the criterion on the fit's Gaussian equivalent."""
        return self.has_additive_errors

    @property
    def parameters(self) -> dict[str, AnyArray]:
        """The parameters that users see besides the dispersion, by name."""
        return {}

    def with_shape(self, shape: AnyArray) -> Self:
        """The family at a solution's `shape`, if it has one."""
        return self

    def with_quantile(self, quantile: float | None) -> Self:
        """The family for the argument `quantile`; None keeps its default."""
        if quantile is not None:
            raise ValueError(f'quantile={quantile!r} requires family="quantile"; got {self.name!r}')
        return self

    def with_threshold(self, t: AnyArray) -> Self:
        """The family with the robustness threshold `t`, if it has one."""
        return self

    def check_response(self, y: AnyArray) -> AnyArray:
        """Which responses are possible. It takes NumPy and JAX arrays."""
        return y == y

    def compute_mean_response(self, rows: Observations) -> Array:
        """The weighted mean of y, or 0.5 if every y is `edge_response` under a barrier."""
        mean = lax.stop_gradient(rows.total_weights @ rows.y / jnp.sum(rows.total_weights))
        return jnp.where(mean == self.edge_response, 0.5, mean) if self.needs_barrier else mean

    def compute_log_deviance_unit(self, rows: Observations) -> Array:
        """The logarithm of the power of y's size to which the deviance is proportional."""
        return jnp.zeros(())

    def initialize_predictor(self, rows: Observations) -> Array:
        """The linear predictor of the mean halfway between each response and their average."""
        eta = self.link_function.forward((rows.y + self.compute_mean_response(rows)) / 2)
        return jnp.nan_to_num(eta, nan=0, posinf=3, neginf=-3)

    def initialize_log_dispersion(self, rows: Observations) -> Array:
        """The dispersion may have y's unit, so its starting value is fitted to a constant mean."""
        if self.dispersion is None:
            return jnp.zeros(())
        rows = lax.stop_gradient(rows)
        eta = jnp.full_like(rows.y, self.link_function.forward(self.compute_mean_response(rows)))
        grid = jnp.asarray(math.log(self.dispersion) + LOG_DISPERSION_GRID)
        losses = lax.map(
            lambda value: rows.total_weights @ self.compute_loss(rows.y, eta, jnp.exp(value)), grid
        )
        # Of the values that fit about equally well, the one nearest to the user's.
        is_plausible = losses < jnp.nanmin(losses) + 1
        return grid[jnp.argmin(jnp.where(is_plausible, jnp.abs(LOG_DISPERSION_GRID), jnp.inf))]

    def compute_loss(self, y: Array, eta: Array, dispersion: Array) -> Array:
        """Minus the log-likelihood at unit weight and scale, up to terms without η."""
        return -self._compute_loglik(y, self.link_function.inverse(eta), dispersion)

    def compute_weighted_loss(self, rows: Observations, eta: Array, dispersion: Array) -> Array:
        """Each row's loss times its count. A weight divides a scale, and multiplies the loss."""
        row_dispersion = dispersion / rows.weights if self.has_scale else dispersion
        return rows.total_weights * self.compute_loss(rows.y, eta, row_dispersion)

    def compute_saturated_loss(self, y: Array, dispersion: Array) -> Array:
        """The loss at μ = y. The deviance is twice the excess over it."""
        is_defined = jnp.isfinite(lax.stop_gradient(self._compute_loglik(y, y, dispersion)))
        y = jnp.where(is_defined, y, 0.5)
        return jnp.where(is_defined, -self._compute_loglik(y, y, dispersion), 0)

    def compute_saturated_loglik(self, y: Array, weights: Array, dispersion: Array) -> Array:
        """The log-likelihood at μ = y."""
        return -weights * self.compute_saturated_loss(y, dispersion)

    def compute_fisher_weights(
        self, expand_loss: Callable[[Array], QuadraticLoss], y: Array, mean: Array
    ) -> Array:
        """An estimate of the expected curvature, given the loss's expansion at any response.

        The score has mean 0, so the observed curvature minus any multiple of it is unbiased. The
        multiple that cancels the dependence on y near μ cancels all of it in an exponential family.
        """
        observed, per_y = expand_loss(y), jax.jvp(expand_loss, (mean,), (jnp.ones_like(mean),))[1]
        is_defined = jnp.isfinite(per_y.weights / per_y.score)
        multiple = jnp.where(is_defined, per_y.weights, 0) / jnp.where(is_defined, per_y.score, 1)
        unbiased = observed.weights - multiple * observed.score
        # Outliers can have a negative curvature, which is distributed over the other rows.
        positive = jnp.maximum(unbiased, 1e-8 * jnp.abs(unbiased))
        return positive * jnp.sum(unbiased) / jnp.sum(positive)

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        """IRLS weights far from the solution, where the curvature may be negative or about 0."""
        # The curvature of the parabola that has the row's score and deviance.
        deviances = self.compute_deviances(expansion, rows, dispersion)
        secant = jnp.where(deviances > 1e-6 * rows.total_weights, expansion.score**2 / deviances, 0)
        return jnp.maximum(jnp.abs(expansion.weights), secant)

    def compute_deviances(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        saturated = rows.total_weights * self.compute_saturated_loss(rows.y, dispersion)
        return 2 * (expansion.loss - saturated)

    def is_perfectly_separated(self, rows: Observations, eta: Array) -> Array:
        """Whether only the bound on λ keeps the linear predictor `eta` finite."""
        return jnp.array(False)

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        """The factor that turns A⁻¹ into the coefficients' covariance."""
        return jnp.ones(())

    def get_dispersion(self, scale: AnyArray, dispersion: AnyArray) -> AnyArray:
        """The dispersion that users see and `sample` takes, from those of a solution."""
        return scale if self.has_scale else dispersion

    def get_sigma(self, scale: AnyArray, dispersion: AnyArray) -> AnyArray:
        """The standard deviation of the noise at unit weight; 1 where there is no scale."""
        return (scale + 1e-300) ** 0.5  # the derivative stays finite at 0

    def sample(self, key: Array, mean: Array, weights: Array, dispersion: Array) -> Array:
        """Draw responses.

        Args:
            key: A `jax.random` key.
            mean: (n,) means.
            weights: (n,) precision weights, or numbers of trials.
            dispersion: The fit's dispersion.

        Returns:
            (n,) responses.
        """
        raise ValueError(
            "a family given by a log-likelihood cannot be sampled from; "
            'use scheme="pairs", or subclass Family and define sample'
        )

    def _compute_loglik(self, y: Array, mean: Array, dispersion: Array) -> Array:
        assert self.log_likelihood is not None
        return self.log_likelihood(y, mean, *([] if self.dispersion is None else [dispersion]))


class ExponentialFamily(Family):
    """A family whose loss is linear in y at a fixed dispersion, and is written in closed form."""

    has_expected_curvature = True

    def initialize_log_dispersion(self, rows: Observations) -> Array:
        return jnp.asarray(math.log(self.dispersion or 1))

    def compute_fisher_weights(
        self, expand_loss: Callable[[Array], QuadraticLoss], y: Array, mean: Array
    ) -> Array:
        return expand_loss(y if self.is_canonical else mean).weights

    def compute_positive_weights(
        self, expansion: QuadraticLoss, rows: Observations, dispersion: Array
    ) -> Array:
        return jnp.abs(expansion.weights)


@dataclass(frozen=True)
class ShapeFamily(Family):
    """A family with a scale and one more parameter, `shape`. Both are estimated with λ."""

    shape: AnyArray = field(default=None, compare=False)  # by default `initial_shape`

    has_scale = has_shape = True
    leaf_fields = ("shape",)
    shape_name: ClassVar[str]
    initial_shape: ClassVar[float]  # where every search starts
    shape_range: ClassVar[tuple[float, float]]  # in increasing order of the coordinate

    @classmethod
    def from_name(cls, name: str) -> Self:
        return cls(None, cls.links[0], 1.0, name, np.float64(cls.initial_shape))

    @property
    def parameters(self) -> dict[str, AnyArray]:
        return {self.shape_name: self.shape}

    @property
    def shape_bounds(self) -> tuple[float, float]:
        """The range of the shape's coordinate."""
        lower, upper = map(self.to_shape_coordinate, self.shape_range)
        return lower, upper

    def with_shape(self, shape: AnyArray) -> Self:
        return replace(self, shape=shape)

    def to_shape_coordinate(self, shape: AnyArray) -> AnyArray:
        """The value that the search moves, by steps of at most 1."""
        raise NotImplementedError

    def from_shape_coordinate(self, coordinate: AnyArray) -> AnyArray:
        raise NotImplementedError

    def estimate_scale(
        self,
        rows: Observations,
        compute_mean: Callable[[], Array],
        deviance: Array,
        edf: Array,
        dispersion: Array,
    ) -> Array:
        return dispersion


def estimate_pearson_scale(
    rows: Observations, mean: Array, edf: Array, compute_variance: Callable[[Array], Array]
) -> Array:
    """Pearson's estimate with Fletcher's correction. `compute_variance` is V(μ)."""
    variance, gradient = jax.jvp(compute_variance, (mean,), (jnp.ones_like(mean),))
    # A mean can round to the end of its range, and an absent row's can be outside it.
    is_defined, n = (variance > 0) & (variance < jnp.inf), jnp.sum(rows.counts)
    residuals, gradient = jnp.where(is_defined, jnp.stack([rows.y - mean, gradient]), 0)
    scaled = residuals / jnp.where(is_defined, variance, 1)
    correction = jnp.maximum(rows.counts @ (gradient * scaled) / n, -0.9)
    return rows.total_weights @ (residuals * scaled) / (n - edf) / (1 + correction)


def xlogx(y: Array) -> Array:
    """y·log y, with a value and a derivative of 0 at y = 0."""
    return y * jnp.log(jnp.where(y > 0, y, 1))
