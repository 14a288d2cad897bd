"""Convert a formula and its encoder to and from plain data."""

from jaxsmooth.data.covariances import LevelCovariance
from jaxsmooth.data.encoder import Encoder
from jaxsmooth.data.variables import EncoderState
from jaxsmooth.formula import expressions
from jaxsmooth.formula.parser import CorrelationTerm, Formula, RandomTerm, SmoothTerm
from jaxsmooth.serialization import schema
from jaxsmooth.serialization.schema import State


def dump_formula(formula: Formula) -> State:
    return schema.FORMULA.dump(
        formula,
        smooths=list(map(schema.SMOOTH_TERM.dump, formula.smooths)),
        randoms=list(map(_dump_random_term, formula.randoms)),
        correlation=formula.correlation and schema.CORRELATION_TERM.dump(formula.correlation),
        variables={label: variable.is_column for label, variable in formula.variables.items()},
    )


def load_formula(state: State) -> Formula:
    """Restore the saved terms. Expressions are parsed again, so they must pass the allow-list."""
    variables = {}
    for label, is_column in state["variables"].items():
        is_response = label == state["response"]
        read_variable = expressions.read_response if is_response else expressions.read_expression
        variables[label] = (
            expressions.make_column(label)
            if is_column
            else read_variable(expressions.parse_expression(label))
        )
    smooths = tuple(SmoothTerm(**schema.SMOOTH_TERM.load(term)) for term in state["smooths"])
    randoms = tuple(map(_load_random_term, state["randoms"]))
    terms: State = {"smooths": smooths, "randoms": randoms}
    if saved := state.get("correlation"):
        terms |= {"correlation": CorrelationTerm(**schema.CORRELATION_TERM.load(saved))}
    return Formula(**schema.FORMULA.load(state, variables=variables, **terms))


def _dump_random_term(term: RandomTerm) -> State:
    return schema.RANDOM_TERM.dump(term, curve=term.curve and schema.SMOOTH_TERM.dump(term.curve))


def _load_random_term(state: State) -> RandomTerm:
    curve = state.get("curve") and SmoothTerm(**schema.SMOOTH_TERM.load(state["curve"]))
    return RandomTerm(**schema.RANDOM_TERM.load(state, curve=curve))


def dump_encoder(encoder: Encoder) -> State:
    encoder_state = schema.ENCODER_STATE.dump(encoder.state)
    covariances = {name: schema.LEVEL_COVARIANCE.dump(k) for name, k in encoder.covariances.items()}
    return schema.ENCODER.dump(
        encoder,
        formula=dump_formula(encoder.formula),
        memory=encoder_state,
        covariances=covariances,
    )


def load_encoder(state: State) -> Encoder:
    formula = load_formula(state["formula"])
    encoder_state = EncoderState(**schema.ENCODER_STATE.load(state["memory"]))
    covariances = {
        name: LevelCovariance(**schema.LEVEL_COVARIANCE.load(saved))
        for name, saved in state.get("covariances", {}).items()
    }
    return Encoder(
        **schema.ENCODER.load(state, formula=formula, memory=encoder_state, covariances=covariances)
    )
