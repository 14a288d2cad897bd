"""From the arguments of `js.fit` to a model and its settings, without fitting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.links import Link
from jaxsmooth.data.columns import Data
from jaxsmooth.data.covariances import Covariances
from jaxsmooth.data.encoder import Encoder, Weights
from jaxsmooth.data.label_checks import check_levels
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.dispersion import add_dispersion, get_dispersion_columns
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings


def prepare_model(
    formula: str,
    data: Data,
    method: str | None = None,
    family: str | Family = "gaussian",
    link: str | Link | None = None,
    lam: float | Sequence[float] | ArrayLike | None = None,
    weights: Weights = None,
    *,
    t: float = 1.5,
    optimizer: Any = None,
    covariances: Covariances = None,
    correlation: str | None = None,
    dispersion: str | None = None,
    select: bool = False,
    quadrature_points: int | None = None,
    quantile: float | None = None,
) -> tuple[ModelBuilder, FitSettings]:
    """Validate the arguments of `js.fit`, read the data, and select the knots and constraints."""
    settings = FitSettings.from_arguments(
        method, family, link, lam, t, optimizer, quadrature_points, quantile
    )
    encoder, frame = Encoder.from_data(
        formula,
        data,
        weights,
        response=settings.response_kind,
        covariances=covariances,
        correlation=correlation,
        dispersion_columns=get_dispersion_columns(dispersion),
    )
    encoder = replace(encoder, formula=encoder.formula.with_selection(select))
    check_levels(encoder, stacklevel=4)
    builder = ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))
    builder = add_dispersion(builder, dispersion, settings.family)
    return builder, settings.for_model(builder)
