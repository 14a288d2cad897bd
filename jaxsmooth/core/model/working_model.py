"""A design with its penalties, in a working basis whose cross-products are well conditioned."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from jaxsmooth.core.design.blocks import RowMap
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.model.penalties import Penalty
from jaxsmooth.core.numerics.pytrees import AnyArray, static
from jaxsmooth.core.random_effects.autoregression import Series
from jaxsmooth.core.random_effects.factors import RandomFactors


@register_dataclass
@dataclass(frozen=True)
class BandStructure:
    """Banded columns that, with the unpenalized ones, span a model with a single smooth."""

    design: DesignMatrix
    penalty: AnyArray  # (q, q), positive definite
    to_working: AnyArray  # (p, q): the working coefficients of each banded column
    width: int = static()  # the number of subdiagonals


class Reparameterization(NamedTuple):
    """The maps between the working parameters and the reported ones."""

    to_coef: AnyArray  # (c, p)
    from_coef: AnyArray  # (p, c)
    to_theta: AnyArray  # lower triangular
    from_theta: AnyArray
    log_volume: AnyArray  # what the change of basis adds to REML's log-determinant
    # Whether ML reports its estimate of σ, as lme does, and not RSS/(n − edf), as gam does.
    reports_ml_scale: AnyArray


@register_dataclass
@dataclass(frozen=True)
class WorkingModel:
    """p ordinary columns, M of them unpenalized, with J penalties and m groups."""

    design: DesignMatrix
    penalty: Penalty
    log_lam_range: AnyArray  # (J, 2): where the fit depends on log λ, per unit of total weight
    null_selector: AnyArray  # (p, M): selects the unpenalized columns; zero columns are padding
    # (p, M): they vanish on ML's random directions, and null_selector' times them is I.
    fixed_effect_functionals: AnyArray
    reparameterization: Reparameterization
    offset: AnyArray | None = None
    band: BandStructure | None = None
    # For each of several diagonal penalties, columns outside its support and the remaining ones.
    schur_partitions: tuple[AnyArray, AnyArray] | None = None
    group_multiplicities: AnyArray | None = None  # (m,): the groups that each group represents
    series: Series | None = None  # if the errors are AR(1)
    dispersion: "WorkingModel | None" = None  # the model of log σ, on the same rows
    constraints: AnyArray = None  # K (m, s): the first s coefficients β satisfy Kβ ≥ 0
    random: RandomFactors = static(default=RandomFactors())
    may_interpolate: bool = static(default=False)  # see `has_many_columns`
    has_random_effects: bool = static(default=False)
    # Whether there are groups, with independent levels, and no other random effects.
    has_one_factor: bool = static(default=False)
    # Whether `random.diagonal_term` may serve its posterior, which then has no derivatives in the
    # design or the weights.
    has_fixed_design: bool = static(default=False)

    def map_rows(self, function: RowMap, n: int) -> "WorkingModel":
        """The model on n rows, with `function` applied to each array that has an entry per row."""
        band = self.band and replace(self.band, design=self.band.design.map_rows(function, n))
        return replace(
            self,
            design=self.design.map_rows(function, n),
            offset=jax.tree.map(function, self.offset),
            band=band,
            series=self.series and self.series.map_rows(function),
            dispersion=self.dispersion and self.dispersion.map_rows(function, n),
        )

    @property
    def penalty_count(self) -> int:
        return self.log_lam_range.shape[-2]

    @property
    def nullity(self) -> Array:
        return jnp.sum(self.null_selector)

    @property
    def unpenalized(self) -> Array:
        return jnp.sum(self.null_selector, axis=1)

    @property
    def is_random_effect(self) -> Array:
        """A mask of the ordinary columns that no reported coefficient depends on, (p,)."""
        return jnp.all(self.reparameterization.to_coef == 0, axis=0)

    @property
    def null_padding(self) -> Array:
        """1 for each zero column of `null_selector`, to add to an otherwise singular diagonal."""
        return 1 - jnp.sum(self.null_selector, axis=0)


def has_many_columns(column_count: int, row_count: int) -> bool:
    """Whether the columns could interpolate the rows, or a resample that lacks half of them."""
    return 2 * column_count >= row_count
