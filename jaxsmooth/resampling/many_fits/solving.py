"""The batched solve of `js.fit_many`, and the results of the fits that share a design."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsmooth import batch
from jaxsmooth.analysis import prediction
from jaxsmooth.analysis.array_model import ArrayModel
from jaxsmooth.analysis.term_layout import get_term_labels
from jaxsmooth.core.estimation.solver import WorkingSolution
from jaxsmooth.core.factorizations.memory import count_factorization_floats
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.data.columns import Data
from jaxsmooth.fitting.components import VarianceComponents, compute_factor_entries
from jaxsmooth.fitting.estimate import Estimate
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.resampling.replicates import Records, predict_records
from jaxsmooth.runtime.padding import get_padded_size
from jaxsmooth.serialization.schema import State

SCALAR_RECORDS = ("edf", "sigma", "loglik")


class FitOutputs(NamedTuple):
    """What the runner returns for a fit. The vectors in `records` may end in padding."""

    solution: WorkingSolution
    records: Records


def solve_problem(
    problem: ArrayModel,
    components: VarianceComponents,
    y: Array | None = None,
    counts: Array | None = None,
) -> FitOutputs:
    fit = problem.solve(y, counts=counts)
    solution, to_theta = fit.solution, problem.model.reparameterization.to_theta
    entries = compute_factor_entries(
        solution.selected.params, solution.selected.is_infinite, to_theta
    )
    records = {name: getattr(fit, name) for name in ("coef", "se", "status", *SCALAR_RECORDS)}
    records["lam"], records["p_value"] = jnp.exp(fit.log_lam), fit.test_terms().p_value
    records["components"] = components.compute_values(
        entries, jnp.sqrt(solution.scale), solution.residual
    )
    return FitOutputs(solution, records)


def build_job(
    task: Partial,
    problem: ArrayModel,
    count: int,
    floats_per_row: int,
    shares_weights: bool = False,
) -> batch.Job:
    """A job of `count` fits of the size of `problem`."""
    model = problem.model
    float_count = floats_per_row * model.design.n + count_factorization_floats(
        model, shares_weights
    )
    parameter_count = model.penalty_count + model.random.theta_count
    is_uneven = parameter_count > 1 or not problem.estimator.family.has_additive_errors
    return batch.Job(task, count, float_count, is_uneven, get_padded_count(count))


def get_padded_count(count: int) -> int:
    """The length of a stack of `count` fits' inputs. Similar counts share a program."""
    return min(1 << (count - 1).bit_length(), get_padded_size(count))


def _find_excessive_variances(builder: ModelBuilder, solutions: WorkingSolution) -> list[int]:
    """The fits that `js.fit` refuses because their noise is lost in the groups' rounding error."""

    def is_refused(params: np.ndarray) -> bool:
        try:
            builder.random.check_variance_ratio(builder.table, params)
        except ValueError:
            return True
        return False

    params, count = solutions.selected.params, len(builder.lam_names)
    # The smallest log λ and the largest θ bound every fit's variances.
    bounds = np.fmin.reduce(params[:, :count]), np.fmax.reduce(np.abs(params[:, count:]))
    if not is_refused(np.concatenate(bounds)):
        return []
    return [index for index, row in enumerate(params) if is_refused(row)]


@dataclass(frozen=True, eq=False)
class DesignFits:
    """The fits on one design.

    Attributes:
        estimate: It supplies the design and the settings. Its solution is the first fit's.
        indices: (k,): the positions of these fits among all.
        records: Their results, each with a leading axis of length k; NaN where a fit failed.
    """

    estimate: Estimate
    indices: np.ndarray
    records: Records

    @classmethod
    def from_outputs(
        cls, builder: ModelBuilder, settings: FitSettings, indices: np.ndarray, outputs: FitOutputs
    ) -> Self:
        """`outputs` has a leading axis of length k, and a solution without padding."""
        (dense, groups), size = outputs.solution.coefs, builder.spec.size
        first = jax.tree.map(lambda values: values[0], outputs.solution)
        records = outputs.records | {"parameters": dense[:, :size]}
        for name in ("coef", "se"):
            records[name] = records[name][:, : len(builder.spec.coef_names)]
        if builder.random.terms:
            blocks = [] if groups is None else [groups.reshape(len(dense), -1)]
            records["effects"] = np.hstack([dense[:, size:], *blocks])
        status = records.pop("status")
        is_finite = np.isfinite(dense.sum(axis=1) + records["edf"])
        status = np.where(is_finite, status, np.maximum(status, Status.NOT_CONVERGED))
        if settings.family.has_additive_errors and settings.lam is None:
            status[_find_excessive_variances(builder, outputs.solution)] = Status.INVALID_INPUT
        for values in records.values():
            values[status >= Status.NOT_CONVERGED] = np.nan
        estimate = Estimate(builder, settings.for_solution(first), first)
        return cls(estimate, indices, records | {"status": status})

    def get_column_names(self, record: str) -> list[str]:
        builder = self.estimate.builder
        match record:
            case "p_value":
                return get_term_labels(builder)
            case "lam":
                return builder.lam_names
            case "components":
                return self.estimate.components.names
        return builder.spec.coef_names

    def predict(
        self, new: Data, scale: str, random: bool, selection: slice = slice(None)
    ) -> np.ndarray:
        """The predictions (fits, rows) of the fits in `selection`."""
        target = prediction.PredictionTarget(scale=scale, random=random)
        linear_map = prediction.build_linear_map(self.estimate, new, target)
        records = {name: values[selection] for name, values in self.records.items()}
        return predict_records(linear_map, records)

    def to_state(self) -> State:
        estimate = self.estimate.to_state()
        return {"estimate": estimate, "indices": self.indices, "records": self.records}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Estimate.from_state(state["estimate"]), state["indices"], state["records"])
