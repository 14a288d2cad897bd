"""The estimator that the arguments `method` and `quadrature_points` mean for a model."""

from numbers import Integral
from typing import Any, NamedTuple

from jaxsmooth.core.estimation.search import SearchOptions
from jaxsmooth.core.families.base import Family, LossKind

MAX_POINTS, MAX_NODES = 100, 10_000


class ModelTraits(NamedTuple):
    """What the choice of an estimator depends on, besides the family."""

    has_random_effects: bool
    has_smooths: bool
    group_effect_count: int  # if the model has one grouping factor, and else 0


def check_quadrature_points(points: Any) -> None:
    is_integer = isinstance(points, Integral) and not isinstance(points, bool)
    if points is not None and not (is_integer and 0 <= points <= MAX_POINTS):
        raise ValueError(
            f"quadrature_points must be None or an integer from 0 to {MAX_POINTS}; got {points!r}"
        )


def select_estimator(
    family: Family, traits: ModelTraits, method: str | None, points: int | None, optimizer: Any
) -> SearchOptions:
    """The options for the arguments `method` and `quadrature_points`, with the model's defaults.

    The result has `quadrature_points=None` only where the solver chooses them from the data.
    """
    obstacle = _describe_obstacle(family, traits)
    method = method or ("reml" if obstacle else "ml")
    if method != "ml":
        obstacle = obstacle or f'method="ml", and method is {method!r}'
    if points is None:
        can_select = traits.group_effect_count == 1 and not family.can_leave_range
        return SearchOptions(method, optimizer, 0 if obstacle else None if can_select else 1)
    if points > 0 and obstacle:
        raise ValueError(f"quadrature_points={points} requires {obstacle}. Omit quadrature_points.")
    if points > 1 and not traits.group_effect_count:
        raise ValueError(
            f"quadrature_points={points} requires one grouping factor with independent levels, "
            "since the likelihood is otherwise not a product of small integrals. Use "
            "quadrature_points=1."
        )
    if (node_count := points**traits.group_effect_count) > MAX_NODES:
        raise ValueError(
            f"quadrature_points={points} for each of {traits.group_effect_count} effects "
            f"gives {node_count:,} nodes, and the limit is {MAX_NODES:,}. Use fewer points."
        )
    return SearchOptions(method, optimizer, int(points))


def _describe_obstacle(family: Family, traits: ModelTraits) -> str | None:
    """What the model lacks for its random effects to be integrated numerically, if anything."""
    if not family.has_likelihood:
        return f"a family whose likelihood needs an approximation, and {family.name} has none"
    if family.has_shape:
        return f"a family with at most one parameter besides the mean, and {family.name} has two"
    if family.loss_kind is not LossKind.LIKELIHOOD:
        return f"a family whose likelihood needs an approximation, and {family.name} does not"
    if not traits.has_random_effects:
        return "a random term, and the model has none"
    if traits.has_smooths:
        return "a model without smooths, whose coefficients are always estimated at the joint mode"
    return None
