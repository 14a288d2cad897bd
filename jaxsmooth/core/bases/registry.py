"""The `Basis` class for each value of `bs`."""

from collections.abc import Sequence
from typing import Any

from jaxsmooth.core.bases.adaptive import AdaptiveBasis
from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.bases.cubic_regression import CubicRegressionBasis
from jaxsmooth.core.bases.cyclic_cubic import CyclicCubicBasis
from jaxsmooth.core.bases.p_spline import PSplineBasis
from jaxsmooth.core.bases.thin_plate import ThinPlateBasis
from jaxsmooth.core.bases.truncated_power import TruncatedPowerBasis
from jaxsmooth.core.numerics.validation import check_choice

_CLASSES: tuple[type[Basis], ...] = (
    CubicRegressionBasis,
    PSplineBasis,
    AdaptiveBasis,
    CyclicCubicBasis,
    TruncatedPowerBasis,
    ThinPlateBasis,
)
BASES = {basis_class.name: basis_class for basis_class in _CLASSES}
DEFAULT_BASIS = CubicRegressionBasis.name
DEFAULT_MULTIVARIATE_BASIS = ThinPlateBasis.name


def get_basis_class(bs: str, option: str = "bs") -> type[Basis]:
    """The class named `bs`. The ValueError for an unknown name refers to it as `option`."""
    check_choice(option, bs, BASES)
    return BASES[bs]


def load_basis(state: Sequence[Any]) -> Basis:
    """The inverse of `Basis.to_state`."""
    name, *fields = state
    return get_basis_class(name)(*fields)
