"""The argument `correlation="ar1(time | id)"`."""

import re
from dataclasses import replace

from jaxsmooth.formula.operators import expand_terms, split_tokens
from jaxsmooth.formula.parser import CorrelationTerm, Formula, FormulaReader

_USAGE = 'correlation must be "ar1(time)" or "ar1(time | id)", with a column of times'


def add_correlation(formula: Formula, text: str | None) -> Formula:
    """`formula` with the residual correlation `text`, whose variables it then defines too."""
    if text is None:
        return formula
    match = (
        re.fullmatch(r"\s*ar1\s*\((.+)\)\s*", text, re.DOTALL) if isinstance(text, str) else None
    )
    tokens = split_tokens(match[1]) if match else []
    if (
        len(tokens) == 0
        or tokens[0] in ("1", "|", ".")
        or tokens[1:2] not in ([], ["|"])
        or len(tokens) == 2
    ):
        raise ValueError(f"{_USAGE}; got {text!r}")
    reader = FormulaReader((), expand_terms)
    reader.variables |= formula.variables
    (time,) = reader.read_parametric_atoms(tokens[0])
    groups: list[tuple[str, ...]] = [()]
    if tokens[2:]:
        groups = list(expand_terms(tokens[2:], reader.read_parametric_atoms, intercept=False))
    if not groups or not all(set(group) <= set(groups[-1]) for group in groups):
        raise ValueError(f"{text!r} needs one factor after the |, such as id, a:b or a/b")
    return replace(
        formula, correlation=CorrelationTerm(time, groups[-1]), variables=reader.variables
    )
