"""Upgrades of a saved result's plain state from each older format to the next.

Format 2 stores the terms that a formula resolved to, and the coding of their factors. Format 1
stored only the formula's text, so the rules that resolved it then are preserved here.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxsmooth.data.terms.coding import Coding, build_coding
from jaxsmooth.formula.operators import Atom, Terms, cross_terms, deduplicate_terms, split_tokens
from jaxsmooth.formula.parser import FormulaReader, Term
from jaxsmooth.serialization.encoder_state import dump_formula
from jaxsmooth.serialization.schema import State


def migrate_state(kind: str, format_number: int, state: State) -> State:
    """The `state` of a result of `kind`, saved in `format_number`, in the current format."""
    for migrate in _MIGRATIONS[format_number - 1 :]:
        state = migrate(kind, state)
    return state


def _migrate_format_1(kind: str, state: State) -> State:
    if kind not in ("fit", "ridge"):
        return state
    encoder, encoder_state = state["encoder"], state["encoder"]["memory"]
    reader = FormulaReader(tuple(encoder["formula"]["dot"]), _expand_format_1_terms)
    formula = reader.read_formula(encoder["formula"]["text"])
    # `||` separated terms, not columns, and each was coded independently.
    randoms = tuple(replace(term, uncorrelated_terms=None) for term in formula.randoms)
    # Booleans were numeric, and ordered factors were like any other.
    contrasts = {
        label: getattr(formula.variables[label].factor, "contrast", None) or "treatment"
        for label, levels in encoder_state["levels"].items()
        if levels is not None
    }

    def code_terms(terms: Sequence[Term]) -> Coding:
        """Every term spanned the indicators of all its factors."""
        return build_coding(terms, contrasts, [contrasts.keys() & term for term in terms])

    transforms = {
        text: _migrate_transform(old) for text, old in encoder_state["transforms"].items()
    }
    encoder = encoder | {
        "formula": dump_formula(replace(formula, randoms=randoms)),
        "memory": encoder_state | {"transforms": transforms, "ordered_factors": []},
        "fixed_coding": code_terms(formula.fixed),
        "random_codings": tuple(code_terms(term.terms) for term in randoms),
    }
    return state | {"encoder": encoder}


def _migrate_transform(state: State) -> State:
    """Format 1 stored the state of formulaic's transforms."""
    if "alpha" in state:
        shifts, norms = ([state[key][k] for k in sorted(state[key])] for key in ("alpha", "norms2"))
        return {"shifts": np.array(shifts), "squared_norms": np.array(norms)}
    if "center" in state:
        identity = {"center": 0.0, "scale": 1.0}
        return identity | {key: float(state[key]) for key in identity if state[key] is not None}
    return {}


def _expand_format_1_terms(
    tokens: Sequence[str], read_atoms: Callable[[str], Sequence[Atom]], *, intercept: bool
) -> Terms[Atom]:
    """`1` was a term like any other: local to its parentheses, and neutral in an interaction."""
    stack = list(reversed(tokens))

    def accept_token(*choices: str) -> str | None:
        return stack.pop() if stack and stack[-1] in choices else None

    def parse_sum(terms: Terms[Atom]) -> Terms[Atom]:
        while stack and not accept_token(")"):
            is_added = True
            while sign := accept_token("+", "-"):
                is_added ^= sign == "-"
            is_zero = accept_token("0") is not None
            operand = [()] if is_zero else parse_product()
            if is_added != is_zero:
                terms = deduplicate_terms(terms + operand)
            else:
                removed = set(map(frozenset, operand))
                terms = [term for term in terms if frozenset(term) not in removed]
        return terms

    def parse_product() -> Terms[Atom]:
        terms = parse_interaction()
        while operator := accept_token("*", "/"):
            right = parse_interaction()
            if operator == "*":
                terms = deduplicate_terms(terms + right + cross_terms(terms, right))
            else:
                terms = deduplicate_terms(terms + cross_terms([sum(terms, ())], right))
        return terms

    def parse_interaction() -> Terms[Atom]:
        terms = parse_power()
        while accept_token(":"):
            terms = cross_terms(terms, parse_power())
        return terms

    def parse_power() -> Terms[Atom]:
        token = stack.pop()
        if token[0] == "(" and not {"|", "||"} & set(inner := split_tokens(token[1:-1])):
            stack.extend([")", *reversed(inner)])
            terms = base = parse_sum([])
        else:
            terms = base = [()] if token == "1" else [(atom,) for atom in read_atoms(token)]
        if accept_token("**", "^"):
            for _ in range(min(int(stack.pop()), len(base)) - 1):
                terms = cross_terms(terms, base)
        return terms

    return sorted(parse_sum([()] if intercept else []), key=len)


_MIGRATIONS = (_migrate_format_1,)
