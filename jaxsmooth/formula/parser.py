"""From a formula's text to its response and its parametric, smooth, random and offset terms."""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxsmooth.core.bases.base import BasisOptions
from jaxsmooth.core.bases.registry import DEFAULT_BASIS, DEFAULT_MULTIVARIATE_BASIS, get_basis_class
from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.formula import expressions
from jaxsmooth.formula.expressions import Expression
from jaxsmooth.formula.operators import Terms, expand_terms, split_tokens

_SMOOTH_OPTIONS = ("k", "bs", "degree", "n_knots", "knots", "by", "fx", "constraint", "xt")
_MIN_VALUES = {"k": 3, "degree": 1, "n_knots": 1}
CONSTRAINTS = ("increasing", "decreasing", "convex", "concave")

Term = tuple[str, ...]  # the labels of the variables that interact; the intercept is ()


@dataclass(frozen=True)
class SmoothTerm:
    """`s(x, ...)`, `te(a, b, ...)` or `ti(a, b, ...)`.

    `k` to `knots` have one entry per margin, and None is the default. `s()` has one margin, of all
    its variables, and a tensor product has one for each variable.
    """

    label: str
    variables: tuple[str, ...]
    k: tuple[int | None, ...]
    bs: tuple[str, ...]
    degree: tuple[int | None, ...]
    n_knots: tuple[int | None, ...]
    knots: tuple[tuple[float, ...] | None, ...]
    by: str | None
    constraint: str | None = None  # one of CONSTRAINTS
    is_interaction: bool = False  # `ti()`: each margin is centered
    is_unpenalized: bool = False  # `fx=True`
    penalizes_null_space: bool = False  # `select=True`

    @property
    def is_tensor(self) -> bool:
        return len(self.bs) > 1

    def get_basis_options(self, margin: int) -> BasisOptions:
        variables = self.variables[margin : margin + 1] if self.is_tensor else self.variables
        return BasisOptions(
            self.label,
            variables[0],
            self.k[margin],
            self.degree[margin],
            self.n_knots[margin],
            self.knots[margin],
            self.is_tensor or self.is_interaction,
            variables[1:],
            self.constraint,
        )


@dataclass(frozen=True)
class RandomTerm:
    """`(terms | group)`: correlated effects for each level of the interaction of `factors`.

    `(a + b || group)` expands to one of these per term, with all of them in `uncorrelated_terms`.
    The encoder splits a term of several columns further, and sets `column_index` in each part.
    """

    label: str
    group: str
    terms: tuple[Term, ...]
    factors: tuple[str, ...]
    uncorrelated_terms: tuple[Term, ...] | None = field(default=None, compare=False)
    column_index: int | None = None
    curve: SmoothTerm | None = None  # the smooth of t, for `s(t, id, bs="fs")`


@dataclass(frozen=True)
class CorrelationTerm:
    """`ar1(time | group)`: AR(1) errors within each level of the interaction of `factors`."""

    time: str
    factors: tuple[str, ...]

    @property
    def description(self) -> str:
        return f"{self.time} | {format_term(self.factors)}" if self.factors else self.time

    @property
    def label(self) -> str:
        return f"ar1({self.description})"


@dataclass(frozen=True)
class _Offset:
    variable: str


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula. Terms refer to variables by label, and `variables` defines each label."""

    text: str
    response: str
    fixed: tuple[Term, ...]
    smooths: tuple[SmoothTerm, ...]
    randoms: tuple[RandomTerm, ...]
    offsets: tuple[str, ...]
    variables: dict[str, Expression]
    dot: tuple[str, ...] | None  # the columns that `.` stands for; None without a `.`
    correlation: CorrelationTerm | None = None

    def with_selection(self, select: bool) -> "Formula":
        """The formula whose penalized smooths have a penalty on their null space, if `select`."""
        if select not in (False, True):
            raise ValueError(f"select must be True or False; got {select!r}")
        smooths = tuple(
            replace(smooth, penalizes_null_space=bool(select) and not smooth.is_unpenalized)
            for smooth in self.smooths
        )
        return replace(self, smooths=smooths)

    def get_columns(self, labels: Iterable[str]) -> list[str]:
        """The columns of the data that these variables read."""
        return list(dict.fromkeys(c for label in labels for c in self.variables[label].columns))

    def get_predictor_columns(self, *, random: bool = True) -> list[str]:
        """The columns of the data that the right-hand side reads."""
        labels = [*itertools.chain(*self.fixed), *self.offsets]
        for smooth in self.smooths:
            labels += smooth.variables if smooth.by is None else (*smooth.variables, smooth.by)
        for term in self.randoms if random else ():
            labels += itertools.chain(*term.terms, term.factors)
        return self.get_columns(labels)

    def get_series_columns(self) -> list[str]:
        """The columns of the data that the residual correlation reads."""
        term = self.correlation
        return [] if term is None else self.get_columns([term.time, *term.factors])

    def get_dot_columns(self, available: Iterable[str]) -> tuple[str, ...]:
        """What `.` means: all columns but the response, smoothed variables and groups."""
        labels = [self.response]
        labels += itertools.chain(*(smooth.variables for smooth in self.smooths))
        labels += itertools.chain(*(term.factors for term in self.randoms))
        labels += () if self.correlation is None else self.correlation.factors
        used = set(self.get_columns(labels))
        return tuple(name for name in available if name not in used)


def parse_formula(text: str, dot: Sequence[str] = ()) -> Formula:
    """Parse and check `text`, in which `.` stands for the columns `dot`. Nothing in it is run."""
    if not isinstance(text, str):
        raise TypeError(f'formula must be a string such as "y ~ s(x)"; got {type(text).__name__}')
    return _parse_cached(text, tuple(dot))


@functools.lru_cache(maxsize=256)
def _parse_cached(text: str, dot: tuple[str, ...]) -> Formula:
    reader = FormulaReader(dot, expand_terms)
    formula = reader.read_formula(text)
    if removed := [label for label in reader.offsets if label not in formula.offsets]:
        raise ValueError(
            f"offset({removed[0]}) cannot be subtracted in {text!r}. Delete it, or for a "
            f"coefficient of -1 write + offset(-({removed[0]}))"
        )
    return formula


def format_term(term: Term) -> str:
    return ":".join(term) if term else "Intercept"


def _parse_token(token: str) -> ast.expr:
    return expressions.parse_expression(token[1:-1] if token[0] == "{" else token)


class FormulaReader:
    """Reads the operands of one formula, and collects its variables. `expand` applies operators."""

    def __init__(self, dot: tuple[str, ...], expand: Callable[..., Terms[Any]]) -> None:
        self.dot = dot
        self.expand = expand
        self.offsets: list[str] = []
        self.has_dot = False
        self.variables: dict[str, Expression] = {}

    def read_formula(self, text: str) -> Formula:
        tokens = split_tokens(text)
        if tokens.count("~") != 1 or "~" in (tokens[0], tokens[-1]):
            raise ValueError(
                f'A formula has a response, one ~ and terms, as in "y ~ s(x)"; got {text!r}'
            )
        split = tokens.index("~")
        terms = self.expand(tokens[split + 1 :], self.read_atoms, intercept=True)
        if split > 1:
            raise ValueError(
                f"The response {text.partition('~')[0].strip()!r} must be one variable. Put "
                "arithmetic inside I(), and a name with spaces or symbols in backticks, as in "
                "`my column`"
            )
        response = self.register_variable(expressions.read_response(_parse_token(tokens[0])))

        fixed = tuple(term for term in terms if all(isinstance(atom, str) for atom in term))
        nonparametric = [term for term in terms if not all(isinstance(atom, str) for atom in term)]
        if any(len(term) > 1 for term in nonparametric):
            raise ValueError(
                f"A smooth, random or offset term cannot be part of an interaction, in {text!r}. "
                "Use s(x, by=g) for a curve for each level, or te(a, b) for a surface"
            )
        smooths = tuple(atom for (atom,) in nonparametric if isinstance(atom, SmoothTerm))
        labels = [smooth.label for smooth in smooths]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"{label} appears twice, with different options; keep one")
        if (response,) in fixed or any(response in smooth.variables for smooth in smooths):
            raise ValueError(
                f"The response {response!r} is also a term of {text!r}; remove it there"
            )
        return Formula(
            text=text,
            response=response,
            fixed=fixed,
            smooths=smooths,
            randoms=tuple(atom for (atom,) in nonparametric if isinstance(atom, RandomTerm)),
            offsets=tuple(atom.variable for (atom,) in nonparametric if isinstance(atom, _Offset)),
            variables=self.variables,
            dot=self.dot if self.has_dot else None,
        )

    def register_variable(self, variable: Expression) -> str:
        if self.variables.setdefault(variable.label, variable) != variable:
            raise ValueError(
                f"{variable.label} is both a column and a calculation; rename the column"
            )
        return variable.label

    def read_variable(self, tree: ast.expr) -> str:
        return self.register_variable(expressions.read_expression(tree))

    def read_parametric_atoms(self, token: str) -> list[str]:
        if token != ".":
            return [self.read_variable(_parse_token(token))]
        self.has_dot = True
        return [self.register_variable(expressions.make_column(name)) for name in self.dot]

    def read_atoms(self, token: str) -> Sequence[Any]:
        if token[0] == "(":
            return self.read_random_terms(token)
        if token[-1] == ")" and isinstance(call := _parse_token(token), ast.Call):
            name = expressions.get_function_name(call)
            if name in expressions.SMOOTHS:
                return [self.read_smooth(name, call)]
            if name == "offset":
                expressions.read_options(call, ())
                self.offsets.append(self.read_variable(call.args[0]))
                return [_Offset(self.offsets[-1])]
        return self.read_parametric_atoms(token)

    def read_random_terms(self, token: str) -> list[RandomTerm]:
        inner = split_tokens(token[1:-1])
        bars = [i for i, item in enumerate(inner) if item in ("|", "||")]
        if len(bars) > 1 or bars[0] in (0, len(inner) - 1):
            raise ValueError(f"A random term has terms, one | and a group; got {token}")
        terms = self.expand(inner[: bars[0]], self.read_parametric_atoms, intercept=True)
        groups = self.expand(inner[bars[0] + 1 :], self.read_parametric_atoms, intercept=False)
        if not terms or not groups or () in groups:
            raise ValueError(f"{token} needs an effect and a grouping column, as in (1 | g)")
        uncorrelated = tuple(terms) if inner[bars[0]] == "||" else None
        blocks = [[term] for term in terms] if uncorrelated else [terms]
        random_terms = []
        for factors, block in itertools.product(groups, blocks):
            effects = ["1" if () in block else "0", *(format_term(term) for term in block if term)]
            group = format_term(factors)
            label = f"{' + '.join(effects)} | {group}"
            random_terms.append(RandomTerm(label, group, tuple(block), factors, uncorrelated))
        return random_terms

    def read_smooth(self, name: str, call: ast.Call) -> SmoothTerm | RandomTerm:
        if any(isinstance(argument, ast.Constant) for argument in call.args):
            raise ValueError(
                f"{ast.unparse(call)} takes unquoted columns, then named options, as in s(x, k=10)"
            )
        variables = tuple(self.read_variable(argument) for argument in call.args)
        if len(set(variables)) < max(len(variables), 1 + (name == "te")):
            raise ValueError(
                f"{ast.unparse(call)}: s() and ti() smooth one or more different variables, and "
                "te(a, b) two or more"
            )
        arguments = expressions.read_options(call, _SMOOTH_OPTIONS, variables=len(variables))
        by = self.read_variable(arguments.pop("by")) if "by" in arguments else None
        label = f"{name}({','.join(variables)})" + ("" if by is None else f":{by}")
        options = {key: expressions.read_literal(key, node) for key, node in arguments.items()}
        if name == "s" and options.get("bs") == "re":
            return _build_random_intercept(label, variables, by, options)
        if name == "s" and options.get("bs") == "fs":
            return _build_random_curve(label, variables, by, options)
        return _build_smooth(name, label, variables, by, options)


def _build_random_intercept(
    label: str, variables: tuple[str, ...], by: str | None, options: dict[str, Any]
) -> RandomTerm:
    if len(variables) > 1 or by is not None or len(options) > 1:
        raise ValueError(
            f'{label}: bs="re" takes one factor and no other option, and means (1 | g). Write a '
            "random slope as (0 + x | g), and an interaction of factors as (1 | g:h)"
        )
    return RandomTerm(f"1 | {variables[0]}", variables[0], ((),), variables)


def _build_random_curve(
    label: str, variables: tuple[str, ...], by: str | None, options: dict[str, Any]
) -> RandomTerm:
    if len(variables) != 2 or by is not None or options.keys() & {"fx", "constraint"}:
        raise ValueError(
            f'{label}: bs="fs" takes a variable and a factor, as in s(t, id, bs="fs"). Its curves '
            "are random effects, so it has no by, fx or constraint"
        )
    options["bs"] = options.pop("xt", DEFAULT_BASIS)
    curve = _build_smooth("s", label, variables[:1], None, options)
    return RandomTerm(label, variables[1], (variables[:1],), variables[1:], curve=curve)


def _build_smooth(
    name: str, label: str, variables: tuple[str, ...], by: str | None, options: dict[str, Any]
) -> SmoothTerm:
    if "xt" in options:
        raise ValueError(f'{label}: xt names the basis of the curves of bs="fs"; use bs here')
    if (constraint := options.pop("constraint", None)) is not None:
        check_choice(f"{label}: constraint", constraint, CONSTRAINTS)
        if len(variables) > 1:
            raise ValueError(f"{label}: constraint={constraint!r} needs a smooth of one variable")
        if constraint in ("convex", "concave") and options.keys() <= {"k"} and options != {"k": 3}:
            # A penalty on the third derivative leaves a parabola unpenalized.
            options |= {"bs": "trunc", "degree": 2}
    if type(is_unpenalized := options.pop("fx", False)) is not bool:
        raise ValueError(f"{label}: fx must be True or False; got {is_unpenalized!r}")
    margin_count = 1 if name == "s" else len(variables)
    values: dict[str, Any] = dict.fromkeys((*_MIN_VALUES, "knots"), (None,) * margin_count)
    default_basis = DEFAULT_BASIS if len(variables) == margin_count else DEFAULT_MULTIVARIATE_BASIS
    values["bs"] = (default_basis,) * margin_count
    for option, value in options.items():
        values[option] = _broadcast_option(label, option, value, margin_count)
    for margin in zip(*values.values(), strict=True):
        _check_margin(label, dict(zip(values, margin, strict=True)))
    values["knots"] = tuple(knots and tuple(map(float, knots)) for knots in values["knots"])
    term = SmoothTerm(
        label,
        variables,
        by=by,
        constraint=constraint,
        is_interaction=name == "ti",
        is_unpenalized=is_unpenalized,
        **values,
    )
    for index, bs in enumerate(term.bs):
        basis_class = get_basis_class(bs, f"{label}: bs")
        if not term.is_tensor and len(variables) > basis_class.max_variable_count:
            raise ValueError(
                f"{label} has {len(variables)} variables, and the limit for bs={bs!r} is "
                f"{basis_class.max_variable_count}. Use a tensor product, as in te(a, b)"
            )
        basis_class.check_options(term.get_basis_options(index))
    return term


def _broadcast_option(label: str, option: str, value: Any, margin_count: int) -> tuple[Any, ...]:
    is_list = isinstance(value, tuple)
    if option == "knots" and is_list:
        is_list = any(item is None or isinstance(item, tuple) for item in value)
    if not is_list:
        return (value,) * margin_count
    if len(value) != margin_count:
        raise ValueError(f"{label}: {option} has {len(value)} entries for {margin_count} margin(s)")
    return value


def _check_margin(label: str, options: dict[str, Any]) -> None:
    knots = options["knots"]
    for option, minimum in _MIN_VALUES.items():
        value = options[option]
        if value is not None and (type(value) is not int or value < minimum):
            raise ValueError(
                f"{label}: {option} must be an integer, {minimum} or more; got {value!r}"
            )
    if knots is not None and not (
        expressions.is_number_list(knots)
        and knots
        and all(a < b for a, b in itertools.pairwise(knots))
    ):
        raise ValueError(f"{label}: knots must be a list of increasing numbers; got {knots!r}")
