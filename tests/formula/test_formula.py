"""Parsing: terms, smooths, random terms and the allow-list."""

import random
import re

import formulaic
import pytest

from jaxsmooth.formula.parser import SmoothTerm, format_term, parse_formula


def parse_term_names(text, dot=()):
    return [format_term(term) for term in parse_formula(text, dot).fixed]


def test_parse_formula_returns_every_kind_of_term():
    formula = parse_formula(
        "y ~ s(x, k=20) + s(z, by=g) + te(a, b) + C(f) + w + offset(log(e)) + (1+t|id)"
    )
    assert formula.response == "y"
    assert formula.fixed == ((), ("C(f)",), ("w",))
    assert [smooth.label for smooth in formula.smooths] == ["s(x)", "s(z):g", "te(a,b)"]
    assert formula.smooths[0] == SmoothTerm(
        "s(x)", ("x",), (20,), ("cr",), (None,), (None,), (None,), None
    )
    assert [(term.label, term.group) for term in formula.randoms] == [("1 + t | id", "id")]
    assert formula.offsets == ("log(e)",)
    assert sorted(formula.get_predictor_columns()) == ["a", "b", "e", "f", "g", "id", *"twxz"]
    assert "id" not in formula.get_predictor_columns(random=False)


def generate_terms(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice("abcde")
    left, right = generate_terms(rng, depth - 1), generate_terms(rng, depth - 1)
    text = f"{left} {rng.choice('++*:/')} {right}"
    return rng.choice([text, f"({text})", f"({text} + f + g)**2", f"({text} + f - g)"])


def test_operators_expand_as_in_formulaic():
    rng = random.Random(0)
    for _ in range(200):
        text = rng.choice(["", "0 + ", "-1 + "]) + generate_terms(rng, 3)
        text += rng.choice(["", " - 1", " + 1", " - a", " - b:a", " + 0"])
        expected = [str(term) for term in formulaic.Formula(text)]
        actual = [":".join(term) or "1" for term in parse_formula(f"y ~ {text}").fixed]
        assert actual == expected, text


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("(t | g)", ["1 + t | g"]),
        ("(0 + t | g)", ["0 + t | g"]),
        ("(t - 1 | g)", ["0 + t | g"]),
        ("(1 + t || g)", ["1 | g", "0 + t | g"]),
        ("(1 | a/b/c)", ["1 | a", "1 | a:b", "1 | a:b:c"]),
        ("(1 | a:b) + (1 | c) + (1|c)", ["1 | a:b", "1 | c"]),
        ("(t * u | `my|group`)", ["1 + t + u + t:u | my|group"]),
    ],
)
def test_random_terms_expand(text, labels):
    assert [term.label for term in parse_formula(f"y ~ {text}").randoms] == labels


def test_options_broadcast_over_margins():
    (smooth,) = parse_formula(
        "y ~ te(a, log(b), k=[4, 6], bs='ps', knots=[None, c(-1, 2.5)])"
    ).smooths
    assert smooth.variables == ("a", "log(b)")
    assert (smooth.k, smooth.bs, smooth.knots) == ((4, 6), ("ps", "ps"), (None, (-1.0, 2.5)))
    (smooth,) = parse_formula('y ~ s(x, bs="trunc", degree=2, knots=[1, 2, 3])').smooths
    assert (smooth.degree, smooth.knots) == ((2,), ((1.0, 2.0, 3.0),))


def test_unusual_names_are_columns():
    formula = parse_formula(
        "`a ~ b` ~ s(s, k=5, by=k) + C(C) + log(Air.Flow) + I(lambda^2) + ağırlık + µ"
    )
    assert formula.response == "a ~ b"
    assert formula.get_predictor_columns() == ["C", "Air.Flow", "lambda", "ağırlık", "µ", "s", "k"]
    assert parse_term_names("y ~ log(`my col`) + log( my_col ) + `my col`") == [
        "Intercept", "log(`my col`)", "log(my_col)", "my col",
    ]  # fmt: skip


def test_dot_expands_under_operators():
    assert parse_term_names("y ~ .**2 - b - 1", "abc") == ["a", "c", "a:b", "a:c", "b:c"]
    formula = parse_formula("log(y) ~ . + s(x) + (t | g) + offset(e)")
    assert formula.get_dot_columns(["y", "x", "t", "g", "e", "w"]) == ("t", "e", "w")
    assert len(parse_formula("y ~ .", [f"x{i}" for i in range(3000)]).fixed) == 3001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x + 1 | g", "in parentheses, as in y ~ x + (1 | g)"),
        ("s(x)", "one ~"),
        ("", "one ~"),
        ("y ~", "one ~"),
        ("y ~ x +", "term is missing"),
        ("a + b ~ x", "must be one variable"),
        ("cbind(a, b, c) ~ x", "two unnamed arguments"),
        ("y ~ cbind(a, b)", "as the whole response"),
        ("log(cbind(a, b)) ~ x", "as the whole response"),
        ("y ~ x - offset(z)", "+ offset(-(z))"),
        ("y ~ 1 / x", "inside I()"),
        ("y ~ (x + 1)^2", "I(x**2)"),
        ("y ~ my col", "backticks"),
        ("y ~ s(my col)", "backticks"),
        ("y ~ s(x", "closing ')'"),
        ("y ~ x)", "closes nothing"),
        ("y ~ `x", "not closed"),
        ("y ~ x^2", "I(x**2)"),
        ("y ~ y + x", "also a term"),
        ("y ~ s(x, bs='gp')", "choose from 'cr', 'ps'"),
        ("y ~ s(g, x, bs='re')", "(0 + x | g)"),
        ("y ~ s(x, kk=3)", "choose from k, bs, degree, n_knots, knots, by"),
        ("y ~ s(x, k=4, k=5)", "sets k twice"),
        ("y ~ s(x, k=2.5)", "k must be an integer"),
        ("y ~ s(x, k=size)", "f-string"),
        ("y ~ s(x, 10)", "named options"),
        ("y ~ s(x, degree=2)", "degree needs"),
        ("y ~ s(x, n_knots=5)", "n_knots needs"),
        ("y ~ s(x, bs='trunc', k=5, n_knots=5)", "only one of"),
        ("y ~ s(x, knots=[2, 1])", "increasing"),
        ("y ~ s(a, b, c, d)", "te(a, b)"),
        ("y ~ te(a, a)", "different"),
        ("y ~ te(a, b, k=[3, 4, 5])", "3 entries for 2"),
        ("y ~ s(x, k=5) + s(x, k=6)", "twice"),
        ("y ~ s(x):g", "by=g"),
        ("y ~ (s(x) | g)", "not allowed inside"),
        ("y ~ (0 | g)", "needs an effect"),
        ("y ~ (1 | a | b)", "one |"),
        ("y ~ C(g, contr.summ)", "'contr.sum'"),
        ("y ~ poly(x, degre=2)", "choose from degree, raw"),
        ("y ~ log(x, 2)", "wrong number of arguments"),
        ("y ~ log(x) + `log(x)`", "both a column and a calculation"),
    ],
)
def test_invalid_formulas_raise_with_a_remedy(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_formula(text)


@pytest.mark.parametrize(
    "code",
    [
        "open('made', 'w')",
        "__import__('os')",
        "I(eval('x'))",
        "np.save('made', x)",
        "x.to_csv('made')",
        "I((x).__class__)",
        "I(log(x).real)",
        "I(x[0])",
        "I([v for v in x])",
        "I((lambda: x)())",
        "I(x * ('a' * 10**10))",
        "I(x + [0] * 10**10)",
        "I(x << 10**10)",
        "I(f'{x}')",
        "log(*x)",
        "I((z := x))",
        "{open('made', 'w')}",
        "scale(x, center=open('made', 'w'))",
        "C(x, levels=open('made', 'w'))",
    ],
)
def test_only_listed_expressions_pass_in_any_position(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    templates = ["{} ~ x", "y ~ {}", "y ~ s({})", "y ~ s(x, by={})", "y ~ s(x, k={})"]
    templates += ["cbind(y, {}) ~ x"]
    for template in [*templates, "y ~ offset({})", "y ~ ({} | g)", "y ~ (1 | {})", "y ~ x - {}"]:
        with pytest.raises(ValueError, match="not allowed"):
            parse_formula(template.format(code))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "*".join(f"x{i}" for i in range(40)),
        "(" + "+".join(f"x{i}" for i in range(200)) + ")**200",
        "(" * 5000 + "x" + ")" * 5000,
        "I(" + "-" * 20000 + "x)",
        "I(" + "+".join(["x"] * 500) + ")",
        "poly(x, 1000000000)",
    ],
    ids=lambda text: text[:12],
)
def test_formulas_over_size_limits_raise(text):
    with pytest.raises(ValueError, match="more than|not allowed|from 1 to 50"):
        parse_formula(f"y ~ {text}")


def test_random_token_sequences_raise_only_value_errors():
    rng = random.Random(1)
    tokens = "x g 1 0 . + - * : / ** | || ( ) ) s( te( C( I( poly( , k= by= [ ] { } 'a' `b` ~ ="
    accepted_count = 0
    for _ in range(5000):
        text = "y ~ " + " ".join(rng.choices(tokens.split(), k=rng.randint(1, 7)))
        try:
            accepted_count += parse_formula(text).response == "y"
        except ValueError as error:
            assert str(error)
    assert accepted_count > 50
