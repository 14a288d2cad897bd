"""`core.solve`: argument checks before the driver, and users' coordinates after it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_static
from jax.typing import ArrayLike

from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.criteria import METHODS
from jaxsmooth.core.estimation.driver import fit_working_model
from jaxsmooth.core.estimation.marginal.defaults import (
    ModelTraits,
    check_quadrature_points,
    select_estimator,
)
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.estimation.search_space import FixedParameters
from jaxsmooth.core.estimation.solver import SearchInputs, WorkingSolution
from jaxsmooth.core.estimation.working_problem import add_offset
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.families.registry import resolve_family
from jaxsmooth.core.model.matrix_model import Model
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.core.numerics.validation import (
    as_float,
    check_choice,
    require_x64,
    use_standard_promotion,
)


@register_static
@dataclass(frozen=True)
class StaticOptions:
    """`SearchOptions` as a pytree without leaves."""

    value: SearchOptions


class WorkingFit(NamedTuple):
    family: Family
    solution: WorkingSolution
    static_options: StaticOptions = StaticOptions(SearchOptions("reml"))

    @property
    def options(self) -> SearchOptions:
        return self.static_options.value


class Solution(NamedTuple):
    """A fit. Where `status` is `Status.INVALID_INPUT` or `RANK_DEFICIENT`, the numbers are NaN.

    Attributes:
        coef: (c,) coefficients of `model.design`.
        fitted: (n,) means, with the random effects and the offset.
        log_lam: (J,) natural logarithms of the smoothing parameters.
        theta: The relative Cholesky factors of correlated random effects, by columns, as in lme4.
        edf: The effective degrees of freedom.
        sigma: The standard deviation of the noise at unit weight; Huber's s; √φ for gamma; else 1.
        dispersion: σ²; Huber's s; φ for gamma; the negative binomial's θ.
        loglik: The ML log-likelihood under "ml", and else the restricted one.
        status: A `Status` code.
        working: The same fit in the model's working basis, for `covariance`.
    """

    coef: Array
    fitted: Array
    log_lam: Array
    theta: Array
    edf: Array
    sigma: Array
    dispersion: Array
    loglik: Array
    status: Array
    working: WorkingFit

    @property
    def family_parameters(self) -> dict[str, Array]:
        """The parameters besides `dispersion`, such as Student's "df" and Tweedie's "power"."""
        return self.working.family.with_shape(self.working.solution.shape).parameters


@use_standard_promotion()
def solve(
    model: Model,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    method: str | None = None,
    family: str | Family = "gaussian",
    log_lam: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    theta: ArrayLike | None = None,
    link: str | Link | None = None,
    t: ArrayLike = 1.5,
    quantile: float | None = None,
    optimizer: Any = None,
    quadrature_points: int | None = None,
) -> Solution:
    """Minimize Σ wᵢ·loss(yᵢ, cᵢ'coef) + Σⱼ λⱼ·coef'Sⱼ·coef, with λ and θ selected by `method`.

    Args:
        model: A design with n rows and c columns, and J penalties.
        y: (n,) responses.
        weights: (n,) precision weights, or a binomial's numbers of trials.
        method: "reml", "ml", "gcv" or "loocv". The default is "ml" for a generalized mixed model
            without smooths, and else "reml".
        family: A name that `js.fit` accepts, or a `Family`.
        log_lam: A scalar or (J,) values that fix log λ.
        counts: (n,) frequencies.
        theta: Values that fix θ, in the order of `Solution.theta`.
        link: A link's name or a `Link`; by default the family's.
        t: Huber's threshold, in robust standard deviations.
        quantile: The probability of `family="quantile"`; a Python number.
        optimizer: An optax optimizer to use instead of Newton's method.
        quadrature_points: glmer's nAGQ, as in `js.fit`.

    Returns:
        A `Solution`. Its derivatives in every array include the change in the selected parameters.

    >>> x = jnp.linspace(0, 1, 50)
    >>> model = Model(jnp.vander(x, 6), [jnp.diag(jnp.array([1.0, 1, 1, 1, 0, 0]))])
    >>> solve(model, x + jnp.sin(40 * x) / 9).coef.shape
    (6,)
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a core.Model, such as fit.model; got {type(model).__name__}"
        )
    arrays = as_operands(y, weights, counts, log_lam, theta, t)
    working, traits = model.working, _get_traits(model.working)
    resolved = resolve_options(method, family, link, optimizer, quadrature_points)["family"]
    resolved = resolved.with_quantile(quantile)
    options = select_estimator(resolved, traits, method, quadrature_points, optimizer)
    return solve_working(working, *arrays, options=options, family=resolved)


def _get_traits(model: WorkingModel) -> ModelTraits:
    """A smooth adds more coefficients than unpenalized columns."""
    has_smooths = model.reparameterization.to_coef.shape[-2] > model.null_selector.shape[-1]
    groups = model.design.groups if model.has_one_factor else None
    return ModelTraits(model.has_random_effects, has_smooths, 0 if groups is None else groups.width)


def as_operands(*values: Any) -> list:
    """The values as arguments of a compiled function. Arrays pass as they are, for speed."""
    require_x64()
    operand_types = (Array, np.ndarray, float, type(None))
    return [value if isinstance(value, operand_types) else as_float(value) for value in values]


def resolve_options(
    method: str | None,
    family: str | Family,
    link: str | Link | None,
    optimizer: Any,
    quadrature_points: int | None = None,
) -> dict[str, Any]:
    """The static arguments of `solve_working` for a model without random effects."""
    method = "reml" if method is None else method
    check_choice("method", method, METHODS)
    check_quadrature_points(quadrature_points)
    options = SearchOptions(method, optimizer)
    return {"options": options, "family": resolve_family(family, link, method)}


def build_fixed_parameters(
    model: WorkingModel, log_lam: ArrayLike | None, theta: ArrayLike | None
) -> FixedParameters:
    def as_vector(name: str, values: ArrayLike, size: int, allows_scalar: bool) -> Array:
        array = jnp.atleast_1d(as_float(values))
        if array.shape != (size,) and not (allows_scalar and array.shape == (1,)):
            raise ValueError(
                f"{name} must have {size} entries for this model; got shape {array.shape}"
            )
        return jnp.broadcast_to(array, (size,))

    if log_lam is not None:
        log_lam = as_vector("log_lam", log_lam, model.penalty_count, True)
    if theta is not None:
        theta = as_vector("theta", theta, model.random.theta_count, False)
        theta = model.reparameterization.from_theta @ theta
    return FixedParameters(log_lam, theta)


@partial(jax.jit, static_argnames=("options", "family"))
def solve_working(
    model: WorkingModel,
    y: ArrayLike,
    weights: ArrayLike | None,
    counts: ArrayLike | None,
    log_lam: ArrayLike | None,
    theta: ArrayLike | None,
    t: ArrayLike,
    *,
    options: SearchOptions,
    family: Family,
    valid: Array | bool = True,
) -> Solution:
    """`solve` for a working model. `valid` is whether the caller's other inputs were."""
    family, fixed = (
        family.with_threshold(as_float(t)),
        build_fixed_parameters(model, log_lam, theta),
    )
    rows = Observations.from_arguments(model.design.n, y, weights, counts)
    return solve_rows(family, model, rows, SearchInputs(fixed), options, valid)


def solve_rows(
    family: Family,
    model: WorkingModel,
    rows: Observations,
    inputs: SearchInputs,
    options: SearchOptions,
    valid: Array | bool = True,
) -> Solution:
    """`solve_working` for assembled rows, which may be invalid, and without `jit`."""
    rows, has_valid_rows = rows.sanitize(family.check_response(rows.y))
    solution = fit_working_model(family, model, rows, inputs, options)
    valid &= jnp.isfinite(jnp.sum(solution.coefs.dense))
    keeps_status = has_valid_rows & (valid | (solution.status >= Status.NOT_CONVERGED))
    status = jnp.where(keeps_status, solution.status, Status.INVALID_INPUT)

    params, count = solution.selected.params, model.penalty_count
    results = (
        model.reparameterization.to_coef @ solution.coefs.dense,
        family.link_function.inverse(add_offset(model, model.design.matvec(solution.coefs))),
        params[:count] if inputs.fixed.log_lam is None else inputs.fixed.log_lam,
        model.reparameterization.to_theta @ params[count:],
        solution.edf,
        family.get_sigma(solution.scale, solution.dispersion),
        solution.dispersion,
        solution.loglik,
    )
    masked = (jnp.where(status >= Status.RANK_DEFICIENT, jnp.nan, result) for result in results)
    return Solution._make([*masked, status, WorkingFit(family, solution, StaticOptions(options))])
