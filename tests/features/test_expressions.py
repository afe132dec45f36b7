import random

import numpy as np
import pytest

from tests.features.pipelines import create_pipeline, run_pipeline
from tinyforest.common.errors import TinyforestError
from tinyforest.features.formula import FUNCTIONS, Step

_rng = np.random.default_rng(0)
ROWS = np.column_stack(
    [_rng.normal(0, 2, 500), _rng.uniform(0.001, 0.003, 500), _rng.normal(101325, 50, 500)]
)
X, Y, Z = ROWS.astype(np.float32).astype(float).T


def evaluate_expression(text, rows=ROWS, **settings):
    pipeline = create_pipeline(rows, expressions=(f"new={text}",), **settings)
    return run_pipeline(pipeline, rows).values[:, -1], pipeline.expressions[0].unsupported_reason


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-3 * np.std(expected))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x*y", X * Y),
        ("z - 101325 - x/4", Z - 101325 - X / 4),
        ("-x**2 + 2^-1*x^3", -(X**2) + X**3 / 2),
        ("x*2^3^2", X * 512),
        ("x/y/z", X / Y / Z),
        ("1/x", 1 / X),
        ("abs(x) + min(x, 1, y) - max(x, 0)", abs(X) + np.minimum(X, Y) - np.maximum(X, 0)),
        ("sqrt(z) * y**1.5", Z**0.5 * Y**1.5),
        ("hypot(x, 1e3*y, .5)", np.sqrt(X**2 + 1e6 * Y**2 + 0.25)),
        (
            "20*log10(y) + ln(z) + log(y, 3) + log2(z)",
            np.log(Y) * (20 / np.log(10) + 1 / np.log(3)) + np.log(Z) + np.log2(Z),
        ),
        ("log1p(abs(x)) * sin(pi/2)", np.log1p(abs(X))),
        ("+".join(["x"] * 400), 400 * X),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_fixed_point_matches_floating_point(text, expected):
    actual, unsupported_reason = evaluate_expression(text)
    assert not unsupported_reason
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("text", "expected", "function"),
    [("sin(x)*y", np.sin(X) * Y, "sin"), ("atan2(x, y)", np.arctan2(X, Y), "atan2"), ("y^x", Y**X, "pow")],
)
def test_host_functions_evaluate_but_are_not_exportable(text, expected, function):
    assert_close(evaluate_expression(text)[0], expected)
    with pytest.raises(TinyforestError, match=rf"new: the board has no {function}\(\).*log it as a column"):
        create_pipeline(ROWS, expressions=(f"new={text}",), window=8).require_exportable()


@pytest.mark.parametrize(("text", "is_host_only"), [("log(x) + log(2)", False), ("log(2*x)", True)])
def test_expression_is_host_only_if_fixed_point_is_inaccurate(text, is_host_only):
    rows = 10 ** np.random.default_rng(0).uniform(-9, 9, (500, 1))
    actual, unsupported_reason = evaluate_expression(text, rows)
    assert ("too wide a range" in unsupported_reason) == is_host_only
    assert_close(actual, np.log(2 * rows[:, 0]))


def test_replaced_column_is_visible_to_later_expressions():
    pipeline = create_pipeline(ROWS, expressions=("x=abs(x)", "root = sqrt(x)", "x=x+1"))
    assert pipeline.feature_names == ("x", "y", "z", "root")
    assert [pipeline.get_input_columns(feature) for feature in range(4)] == [[0], [1], [2], [0]]
    values = run_pipeline(pipeline, ROWS).values
    assert_close(values[:, 0], abs(X) + 1)
    assert (values[:, 1] == Y).all()
    assert_close(values[:, 3], abs(X) ** 0.5)


@pytest.mark.parametrize(
    ("name", "quoted_name"),
    [
        *((name, name) for name in ("abs", "pi", "lambda", "2x", "µA", "acc.x", "温度")),
        ("temp (°C)", '"temp (°C)"'),
        ("a*/b=c", "`a*/b=c`"),
        ('5" pipe\\', '"5"" pipe\\"'),
        ("1", '"1"'),
    ],
)
def test_parser_accepts_any_column_name(name, quoted_name):
    pipeline = create_pipeline(ROWS, (name, "y", "z"), expressions=(f"{quoted_name}=abs({quoted_name})*2",))
    assert pipeline.feature_names == (name, "y", "z")
    assert_close(run_pipeline(pipeline, ROWS).values[:, 0], abs(X) * 2)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    ("text", "reading", "message"),
    [
        ("x/y", 0, "division by zero"),
        ("x/y", 1e-7, "nearly zero"),
        ("sqrt(y)", -1e-4, "square root of a negative"),
        ("log(y)", 0, "logarithm"),
        ("acos(y*300)", 0.004, "acos has no finite value"),
    ],
)
def test_undefined_value_gives_error_with_reason(text, reading, message, window):
    rows = ROWS[:4].copy()
    rows[3, :2] = 1, reading
    windows = run_pipeline(create_pipeline(ROWS, expressions=(f"new={text}",), window=window), rows)
    assert list(windows.errors) == [3]
    assert windows.errors[3].startswith("new is undefined") and message in windows.errors[3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x*y", "no name"),
        ("=x", "no name"),
        ("a=", "unexpected end"),
        ("a=(x", "unexpected end"),
        ("a=x y", "unexpected 'y'"),
        ("a=x\n==y", "unexpected '='"),
        ("a=xx", "did you mean 'x'"),
        ("a=__import__('os')", "no function '__import__'"),
        ("a=x.real", "no input column 'x.real'"),
        ("a=sqrt(x, y)", "cannot take 2"),
        ("a=2*pi", "uses no column"),
        ("a=x/0", "not a finite number"),
        ("a=x*9^9^9", "not a finite number"),
        ("a=sqrt(-y)", "in every row"),
        ("a=" + "(" * 900 + "x" + ")" * 900, "levels of nesting"),
        ("a=" + "-" * 1900 + "x", "levels of nesting"),
        ("a=" + "(" * 9 + "x" + "^15)" * 9, "steps is past the limit"),
        ("a=" + "x+" * 1000 + "x", "characters"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_expression_raises_one_line_error(text, message):
    with pytest.raises(TinyforestError, match=message) as error:
        create_pipeline(ROWS, expressions=(text,))
    assert "\n" not in str(error.value)


def generate_expression(rng, depth):
    if not depth:
        return rng.choice(["x", "y", "z", "x", "y", "0", "1", "2", "0.5", "1e30", "1e-30", "1e300", "e"])
    left, right = (generate_expression(rng, rng.randrange(depth)) for _ in range(2))
    function = rng.choice(list(FUNCTIONS))
    call = f"{function}({', '.join([left, right][: FUNCTIONS[function].min_arguments])})"
    return rng.choice([call, f"-{left}", *(f"({left}{sign}{right})" for sign in "+-*/^")])


def test_fuzzed_expression_gives_pipeline_or_one_line_error():
    rng, planned_count = random.Random(0), 0
    for _ in range(600):
        text = list("a=" + generate_expression(rng, rng.randrange(1, 6)))
        for _ in range(rng.choice([0, 0, 1, 3])):
            text[rng.randrange(len(text))] = rng.choice(["", *'()"`,=*^.e9 \0\n²٣\ud800'])
        try:
            pipeline = create_pipeline(ROWS[:60], expressions=("".join(text),), window=rng.choice([None, 4]))
        except TinyforestError as error:
            assert "\n" not in str(error)
        else:
            planned_count += len(run_pipeline(pipeline, ROWS).values) > 0
    assert planned_count > 150


@pytest.mark.parametrize(
    "corrupt_steps",
    [
        lambda steps: steps[1:],
        lambda steps: steps[:-1],
        lambda steps: (Step("column", 7.0), *steps[1:]),
        lambda steps: (steps[0].replace(shift=steps[0].shift + 3), *steps[1:]),
        lambda steps: (*steps[:-1], steps[-1].replace(shift=3)),
        lambda steps: (*steps[:-1], Step("atan2")),
        lambda steps: (*steps[:-1], Step("system")),
    ],
)
def test_corrupt_steps_fail_validation(corrupt_steps):
    pipeline = create_pipeline(ROWS, expressions=("a=x*y",))
    (expression,) = pipeline.expressions
    with pytest.raises(ValueError, match=r"expression|column"):
        pipeline.replace(expressions=(expression.replace(steps=corrupt_steps(expression.steps)),))
