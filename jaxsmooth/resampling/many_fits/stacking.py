"""Padding the models of unequal groups to a few shapes, so that they share programs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxsmooth.analysis.array_model import ArrayModel
from jaxsmooth.fitting.shape_buckets import ModelShape, choose_bucket, resize
from jaxsmooth.resampling.many_fits.solving import get_padded_count
from jaxsmooth.runtime.padding import pad_rows

# Smaller groups join a stack until their padding has this many entries, and costs a compilation.
MAX_PADDING_ENTRIES = 2**24
COLUMN_MULTIPLE = 4


def stack_problems(problems: Sequence[ArrayModel]) -> Iterator[tuple[list[int], ArrayModel]]:
    """Yield the indices of problems of equal padded structure, and their stacked arrays."""
    stacks: dict[Hashable, list] = {}
    for index, problem in _pad_problems(problems):
        leaves, structure = jax.tree.flatten(problem)
        stacks.setdefault((structure, *map(np.shape, leaves)), []).append((index, problem))
    while stacks:
        indices, members = map(list, zip(*stacks.pop(next(iter(stacks))), strict=True))
        members += members[:1] * (get_padded_count(len(members)) - len(members))
        yield indices, jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def _pad_problems(problems: Sequence[ArrayModel]) -> Iterator[tuple[int, ArrayModel]]:
    shapes = {}
    for index, problem in enumerate(problems):
        shape = ModelShape.from_model(problem.model)
        if choose_bucket(problem.model) == shape:
            yield index, _pad_only_rows(problem.resize(shape), shape)
        else:
            shapes[index] = shape
    for indices in _divide_by_size(shapes):
        rows, columns, nullity, groups = np.max([shapes[i][:4] for i in indices], axis=0).tolist()
        columns = -(-columns // COLUMN_MULTIPLE) * COLUMN_MULTIPLE
        sizes = _round_up(rows), columns, _round_up(nullity), groups and _round_up(groups)
        width = max(problems[index].layout.smooth_columns.shape[1] for index in indices)
        may_interpolate = any(problems[index].model.may_interpolate for index in indices)
        for index in indices:
            problem = _unify_structure(problems[index], width, may_interpolate)
            yield index, problem.resize(ModelShape(*sizes, shapes[index].penalties))


def _unify_structure(problem: ArrayModel, smooth_width: int, may_interpolate: bool) -> ArrayModel:
    """Set what else depends on a group's size and would select another program."""
    columns = problem.layout.smooth_columns
    columns = np.pad(columns, [(0, 0), (0, smooth_width - columns.shape[1])], constant_values=-1)
    return replace(
        problem,
        model=replace(problem.model, may_interpolate=may_interpolate),
        layout=replace(problem.layout, smooth_columns=columns),
    )


def _divide_by_size(shapes: dict[int, ModelShape]) -> list[list[int]]:
    """The keys of `shapes` in classes, each of which is padded to its largest member."""
    classes: list[list[int]] = []
    class_rows, entries = 0, np.inf
    for index in sorted(shapes, key=lambda index: -shapes[index].rows):
        rows = _round_up(shapes[index].rows)
        entries += (class_rows - rows) * shapes[index].columns
        if entries > MAX_PADDING_ENTRIES:
            classes.append([])
            class_rows, entries = rows, 0
        classes[-1].append(index)
    return classes


def _pad_only_rows(problem: ArrayModel, shape: ModelShape) -> ArrayModel:
    """For a large model, which keeps its sparse design."""
    model, row_count = problem.model, _round_up(shape.rows)

    def pad(values: np.ndarray) -> np.ndarray:
        return pad_rows(values, row_count, values[0])

    return replace(
        problem,
        model=model.map_rows(pad, row_count),
        rows=resize(problem.rows, shape._replace(rows=row_count)),
        group_codes=jax.tree.map(pad, problem.group_codes),
    )


def _round_up(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
