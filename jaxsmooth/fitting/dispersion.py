"""The argument `dispersion="~ ..."`: a second `ModelBuilder`, on the rows of the first."""

from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from jaxsmooth.core.design.design_matrix import Coefficients
from jaxsmooth.core.estimation.dispersion.selector import check_dispersion_options
from jaxsmooth.core.estimation.log_sigma import DispersionSolution
from jaxsmooth.core.estimation.search_space import SelectedParameters
from jaxsmooth.core.families.base import Family
from jaxsmooth.core.families.huber import ScaleModel, get_scale_model, replace_scale_model
from jaxsmooth.data.array_columns import ArrayEncoder
from jaxsmooth.data.columns import WEIGHTS
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.label_checks import check_levels
from jaxsmooth.data.model_frame import ModelFrame
from jaxsmooth.fitting.columns.design_spec import DesignSpec
from jaxsmooth.fitting.model_builder import ModelBuilder
from jaxsmooth.fitting.settings import FitSettings
from jaxsmooth.formula.parser import Formula, parse_formula
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.encoder_state import dump_encoder, load_encoder
from jaxsmooth.serialization.schema import State

RESPONSE_NAME = "(log sigma)"
MAX_ENTRIES = 2 * 10**8  # of the columns of both formulas, which the joint mode makes dense


def parse_dispersion(text: str) -> Formula:
    """The formula for log σ, with a placeholder response."""
    if not isinstance(text, str) or not text.lstrip().startswith("~"):
        raise ValueError(
            f'dispersion must be a formula without a response, such as "~ s(x)"; got {text!r}'
        )
    formula = parse_formula(f"`{RESPONSE_NAME}` {text.strip()}")
    if formula.randoms or formula.dot is not None:
        raise ValueError(
            f"dispersion={text!r} can have parametric terms, smooths and offsets, but no random "
            "term and no `.`. For a σ in each group, use the factor itself, as in C(id)."
        )
    if () not in formula.fixed:
        raise ValueError(
            f"dispersion={text!r} needs its intercept: without it, the fit would depend on the "
            "response's unit"
        )
    return formula


def get_dispersion_columns(text: str | None) -> tuple[str, ...]:
    return () if text is None else tuple(parse_dispersion(text).get_predictor_columns())


def add_dispersion(builder: ModelBuilder, text: str | None, family: Family) -> ModelBuilder:
    """`builder` with the model `text` for log σ, whose knots and levels are learned on its rows."""
    if text is None:
        return builder
    check_dispersion_options(family, builder.series is not None)
    formula, table = parse_dispersion(text), builder.table
    smooths = (*builder.encoder.formula.smooths, *formula.smooths)
    if labels := [term.label for term in smooths if term.constraint is not None]:
        raise ValueError(
            f"{labels[0]} has a shape constraint, which the likelihood of a dispersion= model does "
            "not include. Fit without it, and then with it and weights=fit.predict_sigma() ** -2."
        )
    response_columns = builder.encoder.formula.get_columns([builder.encoder.response_name])
    if shared := set(response_columns).intersection(formula.get_predictor_columns()):
        raise ValueError(f"dispersion={text!r} reads the response {min(shared)!r}; remove it there")
    encoder, frame = Encoder.from_data(formula.text, _add_placeholder(table))
    check_levels(encoder)
    dispersion = ModelBuilder(encoder, frame, DesignSpec.from_data(encoder, frame))
    if (entries := table.n * (builder.spec.size + dispersion.size)) > MAX_ENTRIES:
        raise ValueError(
            f"With dispersion= this model's columns have {entries:,} entries. The limit is "
            f"{MAX_ENTRIES:,}; use a smaller k."
        )
    nullity = builder.spec.unpenalized.sum() + dispersion.spec.unpenalized.sum()
    if table.n < nullity:
        raise ValueError(
            f"{table.n} rows are too few: the mean and dispersion={text!r} have {nullity} "
            "unpenalized coefficients"
        )
    return replace(builder, dispersion=dispersion)


def replace_rows(builder: ModelBuilder, encoder: Encoder, table: ModelFrame) -> ModelBuilder:
    """`builder` on `table`, with the same knots and constraints in both of its formulas."""
    dispersion = builder.dispersion
    if dispersion is not None:
        dispersion = _build_on_rows(dispersion.encoder, dispersion.spec, table)
    return replace(builder, encoder=encoder, table=table, dispersion=dispersion)


def describe_dispersion(dispersion: ModelBuilder) -> str:
    """The formula as the user wrote it."""
    return "~" + dispersion.encoder.formula.text.partition("~")[2]


def dump_dispersion(
    builder: ModelBuilder, family: Family, solution: DispersionSolution | None
) -> State | None:
    """None for a fit with a constant σ, which includes every Huber fit of format 1."""
    if solution is None:
        return None if get_scale_model(family) is ScaleModel.CONSTANT else {"coefs": None}
    return schema.DISPERSION_SOLUTION.dump(
        solution,
        coefs=solution.coefs.dense,
        chosen=schema.SELECTED_PARAMETERS.dump(solution.selected),
    ) | {
        "encoder": builder.dispersion and dump_encoder(builder.dispersion.encoder),
        "layout": builder.dispersion and builder.dispersion.spec.to_state(),
    }


def load_dispersion(
    state: State | None, builder: ModelBuilder, settings: FitSettings
) -> tuple[ModelBuilder, FitSettings, DispersionSolution | None]:
    """Add the result of `dump_dispersion`. A Huber fit saved without one has a constant scale."""
    if state is None:
        family = replace_scale_model(settings.family, ScaleModel.CONSTANT)
        return (
            builder,
            replace(settings, estimator=replace(settings.estimator, family=family)),
            None,
        )
    if state["coefs"] is None:  # a Huber fit whose scale has no model
        return builder, settings, None
    if state["encoder"] is not None:
        encoder, spec = load_encoder(state["encoder"]), DesignSpec.from_state(state["layout"])
        builder = replace(builder, dispersion=_build_on_rows(encoder, spec, builder.table))
    selected = SelectedParameters(**schema.SELECTED_PARAMETERS.load(state["chosen"]))
    fields = schema.DISPERSION_SOLUTION.load(
        state, coefs=Coefficients(state["coefs"]), chosen=selected
    )
    return builder, settings, DispersionSolution(**fields)


@dataclass(frozen=True, eq=False)
class JointArrayEncoder(ArrayEncoder):
    """It also reads the columns of the formula for log σ, which `dispersion` encodes."""

    dispersion: ArrayEncoder | None

    @classmethod
    def from_builder(cls, builder: ModelBuilder) -> "JointArrayEncoder":
        inner = builder.dispersion
        return cls(
            builder.encoder,
            builder.table,
            None if inner is None else ArrayEncoder(inner.encoder, inner.table),
        )

    @cached_property
    def levels(self) -> dict[str, pd.Index]:
        levels = ArrayEncoder(self.encoder, self.frame).levels
        if self.dispersion is None:
            return levels
        mean_columns = self.encoder.formula.get_predictor_columns()
        # A code means the same level in both formulas: the mean's, if it reads that column.
        shared = {name: known for name, known in levels.items() if name in mean_columns}
        self.dispersion.levels.update(shared)
        return levels | self.dispersion.levels

    @cached_property
    def names(self) -> list[str]:
        names = ArrayEncoder(self.encoder, self.frame).names
        return list(dict.fromkeys([*names, *self.encoder.dispersion_columns]))


def _add_placeholder(table: ModelFrame) -> pd.DataFrame:
    """The columns of `table` with a response, and without the weights, which are the mean's."""
    series = table.columns.series | {RESPONSE_NAME: 1.0}
    series.pop(WEIGHTS, None)
    return pd.DataFrame(series, index=table.columns.index, copy=False)


def _build_on_rows(encoder: Encoder, spec: DesignSpec, table: ModelFrame) -> ModelBuilder:
    return ModelBuilder(*encoder.encode_for_refit(_add_placeholder(table)), spec)
