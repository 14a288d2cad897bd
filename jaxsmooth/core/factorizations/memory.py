"""The working memory of one member of a batch of fits, from which the batch's size is selected."""

from jaxsmooth.core.factorizations.base import FactorizationRequest
from jaxsmooth.core.factorizations.diagonal import DiagonalFactorization
from jaxsmooth.core.model.working_model import WorkingModel

GROUP_ARRAY_COUNT = 8  # of the size of the groups' cross-products, with their derivatives


def count_factorization_floats(model: WorkingModel, shares_weights: bool) -> int:
    """`shares_weights` means that only the response varies, and that its loss is quadratic."""
    design = model.design
    dense_count = sum(design.blocks[i].size for i in design.dense_block_indices)
    cross_width = sum(design.sizes[i] for i in design.dense_block_indices)
    effect_count = 0 if design.groups is None else design.groups.size
    other_floats = 0
    if shares_weights and DiagonalFactorization.supports(model, FactorizationRequest()):
        assert model.random.diagonal_term is not None
        rank = model.random.diagonal_term.level_count
        return cross_width * (cross_width - rank + 1)
    if design.sparsity is not None:
        other_floats = (sum(design.sizes) - cross_width) * (cross_width + 4)
        cross_width -= sum(design.sizes[i] for i in design.sparsity.table_blocks)
        if design.sparsity.table is not None:
            other_floats += design.sparsity.table.columns.size * (cross_width + 4)
    return dense_count**2 + GROUP_ARRAY_COUNT * (effect_count * (cross_width + 4) + other_floats)
