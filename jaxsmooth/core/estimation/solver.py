"""What the driver needs from the solver of each kind of loss, and what a solver returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import IndicatorBlock
from jaxsmooth.core.design.design_matrix import Coefficients, Gram
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.estimation.search_space import FixedParameters, SearchSpace, SelectedParameters
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.numerics.status import Status


class WarmStart(NamedTuple):
    """A fit to similar data."""

    params: AnyArray = None
    coefs: Coefficients | None = None

    def get_centering_coefficients(self, model: WorkingModel) -> Array | None:
        return None if self.coefs is None else self.coefs.dense * model.unpenalized


class SearchInputs(NamedTuple):
    fixed: FixedParameters = FixedParameters()
    warm_start: WarmStart = WarmStart()
    group_class_codes: IndicatorBlock | None = None  # see `FactorizationRequest`


class WorkingSolution(NamedTuple):
    """A fit in the working basis."""

    coefs: Coefficients
    selected: SelectedParameters
    edf: Array
    scale: Array  # the coefficients' covariance is scale·A⁻¹
    dispersion: Array
    loglik: Array
    status: Array
    quadrature_points: AnyArray = None  # of a fit whose fixed effects are not at the joint mode
    residual: AnyArray = None  # atanh ρ, for AR(1) errors
    shape: AnyArray = None  # the argument of `Family.with_shape`
    pilot_coefs: Coefficients | None = None  # of the log scale that calibrates a quantile's loss
    edf_reductions: AnyArray = None  # of each leading column, by active shape constraints
    log_sigma: DispersionSolution | None = None  # if the noise may vary between rows


@dataclass(frozen=True)
class Solver(ABC):
    """A fitting problem, with the algorithm for its kind of loss. Each subclass is a pytree.

    `optimize` may use any means, and is never differentiated. `prepare_equations`,
    `compute_equations` and `rebuild_solution` define the same solution in differentiable code.
    """

    family: Family
    model: WorkingModel
    rows: Observations
    options: SearchOptions = static()

    def __init_subclass__(cls) -> None:
        register_dataclass(cls, ["family", "model", "rows"], ["options"])

    def calibrate(self, fit: Callable[..., WorkingSolution], inputs: SearchInputs) -> "Solver":
        """The solver after any differentiable pilot fits by `fit`, which is `fit_working_model`."""
        return self

    @abstractmethod
    def optimize(self, inputs: SearchInputs) -> WorkingSolution: ...

    @abstractmethod
    def prepare_equations(self, solution: WorkingSolution, space: SearchSpace) -> Any:
        """The pytree that the next two methods take as `context`."""

    @abstractmethod
    def compute_equations(self, context: Any, params: Array, dispersion: Array) -> Array:
        """Values that are 0 at the solution: one for each entry of `get_free_mask`."""

    @abstractmethod
    def rebuild_solution(
        self, context: Any, selected: SelectedParameters, dispersion: Array, status: Array
    ) -> WorkingSolution: ...

    def get_free_mask(self, solution: WorkingSolution) -> Array:
        """Which parameters follow the data. A further entry is for the log dispersion."""
        return solution.selected.is_free

    def apply_unknowns(self, context: Any, dispersion: Array, changes: Array) -> tuple[Any, Array]:
        """The context and the dispersion after `changes` in the unknowns after the parameters."""
        return context, dispersion * jnp.exp(jnp.sum(changes))

    @abstractmethod
    def linearize(self, solution: WorkingSolution) -> Observations:
        """The response and weights whose Gaussian fit, at the same λ and θ, is `solution`."""

    def compute_precision_correction(self, solution: WorkingSolution) -> Gram | None:
        """What to add to that Gaussian fit's `Gram.dense` to get the coefficients' covariance."""
        return None


def compute_status(is_rank_deficient: Array, converged: Array, is_on_boundary: Array) -> Array:
    status = jnp.where(is_on_boundary, Status.BOUNDARY, Status.CONVERGED)
    status = jnp.where(converged, status, Status.NOT_CONVERGED)
    return jnp.where(is_rank_deficient, Status.RANK_DEFICIENT, status).astype(jnp.int32)
