"""The problem with independent errors that is equivalent to one with AR(1) errors."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxsmooth.core.design.blocks import Block, DenseBlock, IndicatorBlock, ProductBlock
from jaxsmooth.core.design.design_matrix import DesignMatrix
from jaxsmooth.core.design.observations import Observations
from jaxsmooth.core.model.working_model import WorkingModel
from jaxsmooth.core.random_effects.autoregression import AutoregressiveResiduals
from jaxsmooth.core.random_effects.residuals import IndependentResiduals, ResidualStructure


def build_residual_structure(
    model: WorkingModel, rows: Observations, z: Array | None
) -> ResidualStructure:
    """The errors of `rows`, at the coordinate `z` of their correlation if the model has series."""
    if model.series is None or z is None:
        return IndependentResiduals.from_observations(rows)
    return model.series.build_residuals(rows, z)


def decorrelate(
    model: WorkingModel, rows: Observations, z: Array | None
) -> tuple[WorkingModel, Observations]:
    """The regression of the innovations. It has the same coefficients, criteria and likelihood."""
    if model.series is None or z is None:
        return model, rows
    residuals, design = model.series.build_residuals(rows, z), model.design
    blocks = tuple(_subtract_lagged(residuals, block) for block in design.blocks)
    groups = None if design.groups is None else _subtract_lagged(residuals, design.groups)
    y = residuals.subtract_lagged(rows.y if model.offset is None else rows.y - model.offset)
    return (
        replace(
            model, design=replace(design, blocks=blocks, groups=groups), offset=None, series=None
        ),
        Observations(y, residuals.innovations.weights, rows.counts),
    )


def densify_varying_blocks(design: DesignMatrix, constant_count: int) -> DesignMatrix:
    """`design` in the form that `decorrelate` needs, in which no series spans two cells of a block.

    Its last `constant_count` blocks, and its groups, are random terms that have that form.
    """
    blocks, bases = list(design.blocks), list(design.bases)
    for index in range(len(blocks) - constant_count):
        part = DesignMatrix((blocks[index],), (bases[index],), None, design.n)
        blocks[index], bases[index] = DenseBlock(part.to_matrix()), None
    return replace(design, blocks=tuple(blocks), bases=tuple(bases))


def _subtract_lagged(residuals: AutoregressiveResiduals, block: Block) -> Block:
    if isinstance(block, DenseBlock):
        return DenseBlock(residuals.subtract_lagged(block.values))
    assert isinstance(block, ProductBlock) and isinstance(block.outer, IndicatorBlock)
    assert isinstance(block.inner, DenseBlock)
    # Traced codes can split a series, which has no such form. NaN gives that fit a failed status.
    codes = jnp.asarray(block.outer.codes)
    is_valid = (codes == codes[residuals.previous])[:, None]
    values = jnp.where(is_valid, residuals.subtract_lagged(block.inner.values), jnp.nan)
    return ProductBlock(block.outer, DenseBlock(values))
