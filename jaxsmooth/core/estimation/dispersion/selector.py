"""The choice of a solver for a model whose noise may vary between rows."""

from jaxsmooth.core.estimation.dispersion.alternating import AlternatingSolver
from jaxsmooth.core.estimation.dispersion.joint_mode import JointModeSolver
from jaxsmooth.core.estimation.dispersion.robust_scale import RobustScaleSolver
from jaxsmooth.core.estimation.dispersion.sandwich import SandwichSolver
from jaxsmooth.core.estimation.solver import Solver
from jaxsmooth.core.families.base import Family, LossKind
from jaxsmooth.core.families.huber import ScaleModel, get_scale_model
from jaxsmooth.core.model.working_model import WorkingModel


def check_dispersion_options(family: Family, has_series: bool) -> None:
    if not family.has_additive_errors or family.loss_kind not in (
        LossKind.QUADRATIC,
        LossKind.ROBUST,
    ):
        raise ValueError(
            "dispersion= models the standard deviation of additive errors, and needs family="
            f'"gaussian" with the identity link, or "huber"; got the {family.name} family'
        )
    if has_series:
        raise ValueError(
            "dispersion= estimates σ from independent residuals, so it cannot be combined with "
            "correlation=. Model the dependence with random effects, or pass weights=."
        )


def select_dispersion_solver(
    family: Family, model: WorkingModel, method: str
) -> type[Solver] | None:
    """None if the model's noise is constant at unit weight."""
    if model.dispersion is None:
        is_plain = model.series is None and model.constraints is None
        has_few_columns = model.has_one_factor or not model.has_random_effects
        if get_scale_model(family) is ScaleModel.CONSTANT or not (is_plain and has_few_columns):
            return None
        is_parametric = not (model.penalty_count or model.has_random_effects)
        return SandwichSolver if is_parametric else RobustScaleSolver
    check_dispersion_options(family, model.series is not None)
    if family.loss_kind is LossKind.ROBUST:
        return RobustScaleSolver
    has_smooths = model.penalty_count + model.dispersion.penalty_count > 0
    if has_smooths and method == "reml" and not model.has_random_effects:
        return JointModeSolver
    return AlternatingSolver
