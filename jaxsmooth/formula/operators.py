"""The operators of a formula, `+ - * / : **`, expanded to terms as R's `terms` expands them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

NAME = r"(?:[^\W\d]|\.[^\W\d])[\w.\u0300-\u036f]*"
TOKEN = re.compile(
    rf"""`[^`]+`|"[^"]*"|'[^']*'|{NAME}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"""
    r"|\*\*|//|\|\||[=!<>]=|\S"
)
MAX_TERMS = 5_000
MAX_ORDER = 8
MAX_DEPTH = 50
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

Atom = TypeVar("Atom", bound=Hashable)
Terms = list[tuple[Atom, ...]]  # the intercept is ()


def is_name(token: str) -> bool:
    return re.fullmatch(rf"`[^`]+`|{NAME}", token) is not None


def split_tokens(text: str) -> list[str]:
    """The top-level tokens of `text`; a bracketed group, with its function if any, is one."""
    tokens: list[str] = []
    expected: list[str] = []
    start = 0
    for match in TOKEN.finditer(text):
        token = match[0]
        if token in ("`", '"', "'"):
            raise ValueError(f"A quote {token} is not closed in {text!r}")
        if token in _CLOSERS:
            if not expected:
                is_call = token == "(" and tokens and re.fullmatch(NAME, tokens[-1])
                start = text.rindex(tokens.pop(), 0, match.start()) if is_call else match.start()
            expected.append(_CLOSERS[token])
            if len(expected) > MAX_DEPTH:
                raise ValueError(f"The formula nests more than {MAX_DEPTH} brackets")
        elif token in _CLOSERS.values():
            if not expected or expected.pop() != token:
                raise ValueError(f"The bracket {token!r} closes nothing in {text!r}")
            if not expected:
                tokens.append(text[start : match.end()])
        elif not expected:
            tokens.append(token)
    if expected:
        raise ValueError(f"A closing {expected[-1]!r} is missing in {text!r}")
    return tokens


def expand_terms(
    tokens: Sequence[str], read: Callable[[str], Sequence[Atom]], *, intercept: bool
) -> Terms[Atom]:
    """The terms of `tokens`, lowest order unique. `read` returns the atoms that an operand sums."""
    parser = _Parser(tokens, read, is_negated=False)
    terms = sorted(parser.parse_sum(), key=len)
    has_intercept = intercept if parser.has_intercept is None else parser.has_intercept
    return [(), *terms] if has_intercept else terms


class _Parser(Generic[Atom]):
    """Recursive descent, with one method for each level of precedence.

    The intercept is not a term. The last `0` or `1`, at any depth, sets `has_intercept`.
    """

    def __init__(
        self, tokens: Sequence[str], read: Callable[[str], Sequence[Atom]], is_negated: bool
    ) -> None:
        self.text = " ".join(tokens)
        self.stack = list(reversed(tokens))
        self.read = read
        self.is_negated = is_negated  # whether an odd number of minus signs applies to the operand
        self.has_intercept: bool | None = None

    def accept_token(self, *choices: str) -> str | None:
        return self.stack.pop() if self.stack and self.stack[-1] in choices else None

    def parse_sum(self) -> Terms[Atom]:
        terms: dict[frozenset[Atom], tuple[Atom, ...]] = {}
        is_sum_negated = self.is_negated
        while True:
            is_added = True
            while sign := self.accept_token("+", "-"):
                is_added ^= sign == "-"
            self.is_negated = is_sum_negated == is_added
            if constant := self.accept_token("0", "1"):
                self.has_intercept = (constant == "1") != self.is_negated
            else:
                for term in self.parse_product():
                    if is_added:
                        terms.setdefault(frozenset(term), term)
                    else:
                        terms.pop(frozenset(term), None)
            if not self.stack:
                return list(terms.values())
            if self.stack[-1] not in ("+", "-"):
                raise self.make_token_error(self.stack[-1])

    def parse_product(self) -> Terms[Atom]:
        terms = self.parse_interaction()
        while operator := self.accept_token("*", "/"):
            right = self.parse_interaction()
            if operator == "*":
                terms = deduplicate_terms(terms + right + cross_terms(terms, right))
            else:
                parent = tuple(dict.fromkeys(atom for term in terms for atom in term))
                terms = deduplicate_terms(terms + cross_terms([parent], right))
        return terms

    def parse_interaction(self) -> Terms[Atom]:
        terms = self.parse_power()
        while self.accept_token(":"):
            terms = cross_terms(terms, self.parse_power())
        return terms

    def parse_power(self) -> Terms[Atom]:
        has_dot = bool(self.stack) and "." in TOKEN.findall(self.stack[-1])
        terms = base = self.parse_operand()
        if self.accept_token("**", "^"):
            order = self.stack.pop() if self.stack else ""
            if not re.fullmatch("[1-9][0-9]{0,8}", order):
                raise ValueError(f"The power in {self.text!r} must be a positive integer")
            if len(base) == 1 and not has_dot:
                raise ValueError(
                    f"In {self.text!r} a power crosses terms, so it does nothing to a single "
                    "term. For arithmetic write I(x**2), or poly(x, 2)"
                )
            for _ in range(min(int(order), len(base)) - 1):
                terms = cross_terms(base, terms)
        return terms

    def parse_operand(self) -> Terms[Atom]:
        if not self.stack:
            raise ValueError(f"A term is missing at the end of {self.text!r}")
        token = self.stack.pop()
        if token[0] == "(" and not {"|", "||"} & set(inner := split_tokens(token[1:-1])):
            parser = _Parser(inner, self.read, self.is_negated)
            terms = parser.parse_sum()
            if parser.has_intercept is not None:
                self.has_intercept = parser.has_intercept
            return terms
        if token == "." or token[-1] in ")}" or is_name(token):
            return [(atom,) for atom in self.read(token)]
        raise self.make_token_error(token)

    def make_token_error(self, token: str) -> ValueError:
        if token in ("|", "||"):
            remedy = f"Put a random term in parentheses, as in y ~ x + (1 {token} g)"
        else:
            remedy = (
                "Join terms with +, put arithmetic inside I(), and put a name with spaces or "
                "symbols in backticks, as in `my column`"
            )
        return ValueError(f"Unexpected {token!r} in {self.text!r}. {remedy}")


def deduplicate_terms(terms: Iterable[tuple[Atom, ...]]) -> Terms[Atom]:
    unique: dict[frozenset[Atom], tuple[Atom, ...]] = {}
    for term in terms:
        unique.setdefault(frozenset(term), term)
    return list(unique.values())


def cross_terms(left: Terms[Atom], right: Terms[Atom]) -> Terms[Atom]:
    message = f"The formula's interactions expand to more than the limit of {MAX_TERMS:,} terms"
    if len(left) * len(right) > MAX_ORDER * MAX_TERMS:
        raise ValueError(message)
    terms = deduplicate_terms(tuple(dict.fromkeys(a + b)) for a in left for b in right)
    if len(terms) > MAX_TERMS:
        raise ValueError(message)
    if any(len(term) > MAX_ORDER for term in terms):
        raise ValueError(f"An interaction has more than the limit of {MAX_ORDER} variables")
    return terms
