"""The expressions that a formula may contain, checked against an allow-list when it is parsed.

Nothing is passed to `eval`: `variables.py` walks the checked tree, in which every name is a
column, so a formula cannot reach Python's built-ins or the caller's variables.
"""

import ast
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from jaxsmooth.core.numerics.validation import check_choice
from jaxsmooth.formula.operators import MAX_DEPTH, NAME, TOKEN, is_name

_UNARY_NAMES = (
    "abs arccos arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor log log10 "
    "log1p log2 round sign sin sinh sqrt square tan tanh"
)
# name in NumPy and in jax.numpy -> number of arguments; each may also be spelled np.name
ELEMENTWISE = {
    **dict.fromkeys(_UNARY_NAMES.split(), 1),
    **dict.fromkeys(("maximum", "minimum", "power"), 2),
    **dict.fromkeys(("clip", "where"), 3),
}
# transforms that are fitted to the training data -> their options, in order
STATEFUL = {
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "poly": ("degree", "raw"),
    "ns": ("df", "knots", "intercept", "Boundary.knots"),
    "bs": ("df", "knots", "degree", "intercept", "Boundary.knots"),
}
SPLINES = ("ns", "bs")
SMOOTHS = ("s", "te", "ti")
# operator -> the name of its function in NumPy and in jax.numpy
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "logical_not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
CONSTANTS = {"np.pi": math.pi, "np.e": math.e}
CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly")
MAX_DEGREE = 50
MAX_SPLINE_DF = 1000
_LITERALS = {"True": "True", "TRUE": "True", "False": "False", "FALSE": "False", "None": "None"}
_FACTOR_CALLS = ("C", "factor")


@dataclass(frozen=True)
class FactorOptions:
    """The options of `C(g, contr.treatment("b"), levels=[...])`."""

    contrast: str | None = None
    reference: object = None
    levels: tuple[object, ...] | None = None


@dataclass(frozen=True)
class Expression:
    """One variable of a model: a column, or a checked calculation on columns."""

    label: str
    columns: tuple[str, ...]
    tree: ast.expr = field(compare=False, repr=False)
    factor: FactorOptions | None = None

    @property
    def is_column(self) -> bool:
        """Whether `label` is a column's name. Otherwise it is the text of the calculation."""
        return isinstance(self.tree, ast.Name) and self.factor is None

    @property
    def is_binomial_counts(self) -> bool:
        return get_function_name(self.tree) == "cbind"


def parse_expression(text: str) -> ast.expr:
    """Parse `text` as Python, except that each name, dotted or in backticks, is one `ast.Name`."""
    tokens = TOKEN.findall(text)
    names: dict[str, str] = {}
    for i, token in enumerate(tokens):
        if is_name(token) and token not in _LITERALS:
            tokens[i] = f"_{i}"
            names[tokens[i]] = _quote_name(token[1:-1]) if token[0] == "`" else token
        else:
            tokens[i] = "**" if token == "^" else _LITERALS.get(token, token)
    try:
        if "#" in tokens:
            raise SyntaxError
        tree = ast.parse(" ".join(tokens), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"{text!r} is not allowed in a formula: it is not a valid expression. A name with "
            "spaces or symbols needs backticks, as in `my column`"
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(2 * MAX_DEPTH):
        for node in level:
            if isinstance(node, ast.Name):
                node.id = names[node.id]
            elif isinstance(node, ast.keyword | ast.Attribute):
                attribute = "arg" if isinstance(node, ast.keyword) else "attr"
                setattr(node, attribute, names.get(getattr(node, attribute)))
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise ValueError(f"An expression nests more than {2 * MAX_DEPTH} operations")


def make_column(name: str) -> Expression:
    return Expression(name, (name,), ast.Name(_quote_name(name)))


def read_expression(tree: ast.expr) -> Expression:
    """Check `tree` against the allow-list."""
    label, factor = ast.unparse(tree), None
    if isinstance(tree, ast.Name) and tree.id not in CONSTANTS:
        return make_column(get_column_name(tree))
    if isinstance(tree, ast.Call) and get_function_name(tree) in _FACTOR_CALLS:
        factor = _read_factor_options(tree)
        tree = tree.args[0]
    columns = tuple(dict.fromkeys(_check_node(tree, outermost=factor is None)))
    if not columns:
        raise ValueError(f"{label} uses no column of the data")
    return Expression(label, columns, tree, factor)


def read_response(tree: ast.expr) -> Expression:
    """As `read_expression`, but `cbind(successes, failures)` is also allowed."""
    if not isinstance(tree, ast.Call) or get_function_name(tree) != "cbind":
        return read_expression(tree)
    label = ast.unparse(tree)
    if len(tree.args) != 2 or tree.keywords:
        raise ValueError(f"{label} must have two unnamed arguments: cbind(successes, failures)")
    columns = (name for argument in tree.args for name in _check_node(argument))
    return Expression(label, tuple(dict.fromkeys(columns)), tree)


def get_column_name(node: ast.Name) -> str:
    return node.id[1:-1] if node.id[0] == "`" else node.id


def get_function_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return re.sub(r"^(np|numpy)\.", "", node.func.id)
    return None


def read_options(
    call: ast.Call, names: Collection[str], *, variables: int = 1
) -> dict[str, ast.expr]:
    """The arguments that follow the first `variables`, by name; `names` lists them in order."""
    if not variables <= len(call.args) <= variables + len(names):
        raise ValueError(f"{ast.unparse(call)} has the wrong number of arguments")
    arguments = dict(zip(names, call.args[variables:], strict=False))
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg not in names:
            choices = f"choose from {', '.join(names)}" if names else "it takes none"
            raise ValueError(f"{ast.unparse(call)} has no option {keyword.arg!r}; {choices}")
        if keyword.arg in arguments:
            raise ValueError(f"{ast.unparse(call)} sets {keyword.arg} twice")
        arguments[keyword.arg] = keyword.value
    return arguments


def read_literal(option: str, node: ast.expr) -> Any:
    """A number, string, boolean or None, or a tuple of them, spelled [1, 2] or c(1, 2)."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("c"), items, []):
            return tuple(read_literal(option, item) for item in items)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Constant(int() | float() | str() | None):
            return node.value
    raise ValueError(
        f"{option}={ast.unparse(node)} is not allowed: write out a number, a quoted string or a "
        "list. A formula cannot read your variables, so put their values in with an f-string"
    )


def read_transform_options(call: ast.Call) -> dict[str, Any]:
    """The checked options of a call to one of `STATEFUL`."""
    arguments = read_options(call, STATEFUL[str(get_function_name(call))])
    values = {name: read_literal(name, node) for name, node in arguments.items()}
    if get_function_name(call) in SPLINES:
        values = {name: value for name, value in values.items() if value is not None}
        _check_spline_options(ast.unparse(call), values)
    elif not all(isinstance(value, int | float) for value in values.values()):
        raise ValueError(f"The options of {ast.unparse(call)} must be numbers or booleans")
    degree = values.get("degree", 1)
    if type(degree) is not int or not 1 <= degree <= MAX_DEGREE:
        raise ValueError(f"The degree of {ast.unparse(call)} must be from 1 to {MAX_DEGREE}")
    return values


def _check_spline_options(label: str, options: dict[str, Any]) -> None:
    df, knots = options.get("df", 1), options.get("knots", ())
    if type(df) is not int or not 1 <= df <= MAX_SPLINE_DF:
        raise ValueError(f"{label}: df must be an integer from 1 to {MAX_SPLINE_DF:,}; got {df!r}")
    if "df" in options and "knots" in options:
        raise ValueError(f"{label}: specify only one of df and knots")
    if type(options.get("intercept", False)) is not bool:
        raise ValueError(f"{label}: intercept must be True or False; got {options['intercept']!r}")
    if not is_number_list(knots if isinstance(knots, tuple) else (knots,)):
        raise ValueError(f"{label}: knots must be a list of numbers; got {knots!r}")
    ends = options.get("Boundary.knots", (0, 1))
    if not is_number_list(ends) or len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"{label}: Boundary.knots must be two increasing numbers; got {ends!r}")


def is_number_list(value: object) -> bool:
    """Whether a literal is a list of finite numbers."""
    return isinstance(value, tuple) and all(
        type(item) in (int, float) and abs(item) < 1e308 for item in value
    )


def _quote_name(name: str) -> str:
    is_bare = re.fullmatch(NAME, name) and name not in _LITERALS and name not in CONSTANTS
    return name if is_bare else f"`{name}`"


def _check_node(node: ast.expr, *, outermost: bool = False) -> list[str]:
    """The columns that `node` reads, if all of it is on the allow-list."""
    match node:
        case ast.Name(name):
            return [] if name in CONSTANTS else [get_column_name(node)]
        case ast.Constant(int() | float() as number) if abs(number) < 1e308:
            return []
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            operands = [operand]
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            operands = [left, right]
        case ast.Compare(ast.Name() as left, [ast.Eq() | ast.NotEq()], [ast.Constant(str())]):
            operands = [left]
        case ast.Compare(left, [comparison], [right]) if type(comparison) in OPERATORS:
            operands = [left, right]
        case ast.Call(ast.Name()):
            operands = _check_call(node, outermost)
        case _:
            raise ValueError(
                f"{ast.unparse(node)} is not allowed in a formula, which takes columns, numbers, "
                "arithmetic, comparisons and the listed functions. Compute it as a column instead"
            )
    return [name for operand in operands for name in _check_node(operand)]


def _check_call(call: ast.Call, outermost: bool) -> list[ast.expr]:
    name = get_function_name(call)
    is_matrix = name in ("poly", *SPLINES)
    if name in (*SMOOTHS, "offset", *_FACTOR_CALLS) or (is_matrix and not outermost):
        raise ValueError(f"{ast.unparse(call)} is not allowed inside another expression")
    if name in STATEFUL:
        read_transform_options(call)
        return call.args[:1]
    if name == "I" or name in ELEMENTWISE:
        read_options(call, (), variables=1 if name == "I" else ELEMENTWISE[name])
        return call.args
    if name == "cbind":
        raise ValueError("cbind(successes, failures) is not allowed except as the whole response")
    allowed = ", ".join([*SMOOTHS, "offset", "C", "I", *STATEFUL, *ELEMENTWISE])
    raise ValueError(
        f"The function {ast.unparse(call.func)} is not allowed in a formula; choose from "
        f"{allowed}, or compute it as a column"
    )


def _read_factor_options(call: ast.Call) -> FactorOptions:
    arguments = read_options(call, ("contrasts", "levels"))
    levels = read_literal("levels", arguments["levels"]) if "levels" in arguments else None
    if levels is not None and (not isinstance(levels, tuple) or len(set(levels)) < len(levels)):
        raise ValueError(f"levels must be a list without repeats in {ast.unparse(call)}")
    if (node := arguments.get("contrasts")) is None:
        return FactorOptions(levels=levels)
    spelling = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    # patsy spells contr.sum as Sum.
    name = f"contr.{spelling.lower()}" if spelling.lower() in CONTRASTS else spelling
    check_choice("contrasts", name, [f"contr.{contrast}" for contrast in CONTRASTS])
    reference = None
    if isinstance(node, ast.Call):
        accepted = ("base", "reference") if name == "contr.treatment" else ()
        for option, value in read_options(node, accepted, variables=0).items():
            reference = read_literal(option, value)
    return FactorOptions(name.removeprefix("contr."), reference, levels)
