"""The inputs of `build_model`: a spec, which has no entry per row, and the columns of the data."""

from dataclasses import dataclass
from typing import NamedTuple

from jax.tree_util import register_dataclass

from jaxsmooth.core.bases.base import Basis
from jaxsmooth.core.model.penalties import Penalty
from jaxsmooth.core.model.working_model import Reparameterization
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.random_effects.autoregression import SeriesInput, SeriesSpec
from jaxsmooth.core.random_effects.factors import RandomFactors


class SmoothInput(NamedTuple):
    x: tuple[AnyArray, ...]  # (n,) for each margin
    by: AnyArray | None = None  # (n,), for a numeric `by`
    by_codes: AnyArray | None = None  # integers (n,), for a factor `by`


class RandomInput(NamedTuple):
    codes: AnyArray  # integers (n,); −1 for an unseen level
    values: AnyArray  # (n, q)


class ModelColumns(NamedTuple):
    """The predictors, as NumPy arrays or as JAX arrays, which may be traced."""

    fixed: AnyArray | None = None  # (n, c): the parametric columns
    smooths: tuple[SmoothInput, ...] = ()
    randoms: tuple[RandomInput, ...] = ()  # empty to omit the random effects from a design
    offset: AnyArray | None = None
    series: SeriesInput | None = None  # for AR(1) errors; a prediction needs none

    @property
    def row_count(self) -> int:
        return len(self.smooths[0].x[0] if self.fixed is None else self.fixed)


@register_dataclass
@dataclass(frozen=True, eq=False)
class SmoothSpec:
    margins: tuple[Basis, ...]
    local_basis: AnyArray  # maps the term's working coefficients to those of its local columns
    level_count: int = static(default=1)  # of a factor `by`


@register_dataclass
@dataclass(frozen=True, eq=False)
class RandomTermSpec:
    whitening: AnyArray  # (q, q); it applies only if q > 1
    level_count: int = static()
    is_blocked: bool = static()  # whether the term belongs to the largest grouping factor
    # With a known covariance: the map from its working coefficients to its levels' effects.
    basis: AnyArray = None
    # What `basis` leaves of each level's variance, and last that of an unseen level.
    residual_variances: AnyArray = None


@register_dataclass
@dataclass(frozen=True, eq=False)
class ColumnSpec:
    """The working columns: (fixed − center)·whitening, the smooths, and the random terms."""

    center: AnyArray | None = None
    whitening: AnyArray | None = None  # None if `fixed` is already in the working basis
    smooths: tuple[SmoothSpec, ...] = ()
    random_terms: tuple[RandomTermSpec, ...] = ()
    group_count: int = static(default=0)  # the levels of the largest grouping factor, padded
    # Whether `fixed` is one column of ones, to be stored in one byte per row instead of eight.
    has_compact_intercept: bool = static(default=False)


@register_dataclass
@dataclass(frozen=True, eq=False)
class BandSpec:
    """The `BandStructure` of a model with one smooth, without its rows."""

    local_basis: AnyArray
    penalty: AnyArray
    to_working: AnyArray
    width: int = static()


@register_dataclass
@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model without its rows. The fields after `columns` are those of `WorkingModel`."""

    columns: ColumnSpec
    penalty: Penalty
    log_lam_range: AnyArray
    null_selector: AnyArray
    fixed_effect_functionals: AnyArray
    reparameterization: Reparameterization
    band: BandSpec | None = None
    schur_partitions: tuple[AnyArray, AnyArray] | None = None
    series: SeriesSpec | None = None
    constraints: AnyArray = None
    random: RandomFactors = static(default=RandomFactors())
    splits_series: bool = static(default=False)  # whether an ordinary random term's levels do
