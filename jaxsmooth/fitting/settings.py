"""The options of `js.fit`, validated."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxsmooth.core.estimation.marginal.defaults import ModelTraits, select_estimator
from jaxsmooth.core.estimation.search_space import FixedParameters
from jaxsmooth.core.estimation.solve import resolve_options
from jaxsmooth.core.estimation.solver import SearchInputs, WorkingSolution
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.huber import check_huber_threshold
from jaxsmooth.core.families.links import Link
from jaxsmooth.core.families.registry import get_saved_family
from jaxsmooth.core.numerics.status import Status
from jaxsmooth.fitting.compiled_functions import Estimator
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.schema import State

MAX_THRESHOLD = 1e100  # replaces an infinite t


def get_model_traits(builder: ModelBuilder) -> ModelTraits:
    random = builder.random
    effect_count = random.blocked[-1].stop if random.blocked and not random.ordinary else 0
    has_curves = any(term.curve for term in builder.encoder.formula.randoms)
    has_smooths = bool(builder.spec.components) or has_curves
    return ModelTraits(bool(random.terms), has_smooths, effect_count)


@dataclass(frozen=True, eq=False)
class FitSettings:
    """`estimator` follows the arguments only after `for_model`, which applies their defaults."""

    estimator: Estimator
    lam: np.ndarray | None
    t: float
    requested_method: str | None
    quadrature_points: int | None  # as requested

    @classmethod
    def from_arguments(
        cls,
        method: str | None,
        family: str | Family,
        link: str | Link | None,
        lam: Any,
        t: float,
        optimizer: Any = None,
        quadrature_points: int | None = None,
        quantile: float | None = None,
    ) -> "FitSettings":
        check_huber_threshold(t)
        if lam is not None:
            values = np.asarray(lam)
            if values.dtype.kind not in "iuf" or values.ndim > 1 or not (values >= 0).all():
                raise ValueError(
                    f"lam must be a number, or one for each penalty, and at least 0; got {lam!r}"
                )
            lam = np.array(lam, float, ndmin=1)
        resolved = resolve_options(method, family, link, optimizer, quadrature_points)
        t = min(float(t), MAX_THRESHOLD)
        configured = resolved["family"].with_threshold(np.float64(t)).with_quantile(quantile)
        estimator = Estimator(configured, resolved["options"])
        return cls(estimator, lam, t, method, quadrature_points)

    def for_model(self, builder: ModelBuilder) -> "FitSettings":
        """The settings whose estimator has the defaults of this model."""
        arguments = self.requested_method, self.quadrature_points, self.estimator.options.optimizer
        options = select_estimator(self.family, get_model_traits(builder), *arguments)
        return replace(self, estimator=replace(self.estimator, options=options))

    def for_solution(self, solution: WorkingSolution) -> "FitSettings":
        """The settings whose estimator has the shape and the quadrature points of `solution`."""
        family, options = self.family.with_shape(solution.shape), self.estimator.options
        if solution.quadrature_points is not None:
            options = options._replace(quadrature_points=int(solution.quadrature_points))
        return replace(self, estimator=replace(self.estimator, family=family, options=options))

    def with_method(self, method: str, lam: np.ndarray | None) -> "FitSettings":
        """The arguments of a refit, to pass to `for_model`."""
        points = self.quadrature_points if method == "ml" else 0
        return replace(self, requested_method=method, quadrature_points=points, lam=lam)

    def get_fallback(self, solution: WorkingSolution) -> "FitSettings | None":
        """The joint mode, if the default fails because a mean is on the edge of its range."""
        is_default = self.quadrature_points is None and self.uses_marginal_likelihood
        if is_default and self.family.can_leave_range and solution.status == Status.NOT_CONVERGED:
            return replace(self, quadrature_points=0)
        return None

    @property
    def uses_marginal_likelihood(self) -> bool:
        """Whether the fixed effects maximize it, and are not at the joint mode."""
        return self.estimator.options.quadrature_points != 0

    def describe_method(self) -> str:
        points, description = self.estimator.options.quadrature_points, self.method
        if points == 1:
            description += ", Laplace approximation"
        elif points:
            description += f", adaptive Gauss–Hermite quadrature with {points} points"
        return description + ("" if self.lam is None else ", with λ fixed")

    @property
    def notes(self) -> list[str]:
        """What a summary should say about an estimator that was chosen from the data."""
        if self.quadrature_points is not None or self.estimator.options.quadrature_points in (0, 1):
            return []
        return [
            "The Laplace approximation is biased on these data, whose groups each carry little "
            "information, so the fit uses quadrature. quadrature_points=1 gives glmer's default."
        ]

    @property
    def method(self) -> str:
        return self.estimator.options.method

    @property
    def family(self) -> Family:
        return self.estimator.family

    @property
    def quantile(self) -> float | None:
        quantile = self.family.parameters.get("quantile")
        return None if quantile is None else float(quantile)

    @property
    def response_kind(self) -> str:
        return "binary" if self.family.weights_are_trials else "numeric"

    def build_search_inputs(self, builder: ModelBuilder) -> SearchInputs:
        """For fits whose counts are constant within groups."""
        names, log_lam = builder.lam_names, None
        if self.lam is not None:
            if len(self.lam) not in (1, len(names)):
                raise ValueError(f"lam has {len(self.lam)} values, but the penalties are {names}")
            with np.errstate(divide="ignore"):
                log_lam = np.log(np.broadcast_to(self.lam, len(names)))
        # The working weights of other families differ between groups of one class.
        codes = builder.compute_group_class_codes() if self.family.has_additive_errors else None
        return SearchInputs(FixedParameters(log_lam), group_class_codes=codes)

    def to_state(self) -> State:
        family = self.family
        return schema.FIT_SETTINGS.dump(self, family=get_saved_family(family), link=family.link)
