"""The fitted model of log σ, and the weights that it gives the model of the mean."""

from typing import NamedTuple

from jaxsmooth.core.design.design_matrix import Coefficients, DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.estimation.search_space import SelectedParameters
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.numerics.namespaces import get_namespace
from jaxsmooth.core.numerics.pytrees import AnyArray

MAX_LOG_RATIO = 100.0  # keeps the weight of an absent or extrapolated row finite


class DispersionSolution(NamedTuple):
    """A row's σ is the fit's `sigma` times exp(η − center), for η = design·coefs + offset.

    Attributes:
        coefs: The working coefficients.
        selected: Their smoothing parameters.
        center: The mean of η over the fitted rows.
        log_unit: The constant that the estimating equations add to η to get log σ.
        edf: The effective degrees of freedom, with the intercept's.
        is_active: False where a Huber fit kept a constant scale, and `coefs` is 0.
        covariance: That of `coefs`; None if the columns are those of the mean's model.
    """

    coefs: Coefficients
    selected: SelectedParameters
    center: AnyArray
    log_unit: AnyArray
    edf: AnyArray
    is_active: AnyArray
    covariance: AnyArray = None

    @property
    def shares_mean_columns(self) -> bool:
        return self.covariance is None

    def compute_sigma_ratios(self, design: DesignMatrix, offset: AnyArray | None) -> AnyArray:
        """Each row's σ over the fit's `sigma`, (n,). `offset` is that of `design`'s formula."""
        eta = design.multiply(self.coefs.dense[: sum(design.sizes)]) - self.center
        if offset is not None and not self.shares_mean_columns:
            eta = eta + offset
        xp = get_namespace(eta)
        return xp.exp(xp.clip(eta, -MAX_LOG_RATIO, MAX_LOG_RATIO))


def reweight_rows(
    model: WorkingModel, rows: Observations, solution: DispersionSolution | None
) -> Observations:
    """`rows` with the weights under which their errors have one variance."""
    if solution is None:
        return rows
    model = model.dispersion or model
    return rows._replace(
        weights=rows.weights / solution.compute_sigma_ratios(model.design, model.offset) ** 2
    )
