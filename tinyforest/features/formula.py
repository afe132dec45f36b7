"""Parses NAME=EXPRESSION into a formula: steps for a stack machine, with constants folded.

Python's own parser is not used, because it rejects or normalizes many column names.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import MAX_EXPRESSION_CHARACTERS, MAX_EXPRESSION_DEPTH, require_at_most
from tinyforest.common.records import Record
from tinyforest.features.operations import HOST_FUNCTIONS, OPERATIONS

COLUMN, NUMBER = "column", "number"  # the steps that only push a value; all others name an operation
MAX_STEPS = 2 * MAX_EXPRESSION_CHARACTERS
MAX_EXPANDED_POWER = 16


class Step(Record, frozen=True):
    operation: str
    value: float = 0.0  # the number, or the column index
    shift: int = 0  # the fixed-point operation's shift; a number or reading is multiplied by 2^shift

    @property
    def arity(self) -> int:
        return OPERATIONS[self.operation].arity if self.operation in OPERATIONS else 0


type Formula = tuple[Step, ...]


def _create_constant(value: float) -> Formula:
    if not math.isfinite(value):
        raise TinyforestError("a constant part of it is not a finite number: correct that part")
    return (Step(NUMBER, value),)


def get_constant(formula: Formula) -> float | None:
    return formula[0].value if len(formula) == 1 and formula[0].operation == NUMBER else None


def _apply_operation(operation: str, *operands: Formula) -> Formula:
    constants = [get_constant(operand) for operand in operands]
    if None not in constants:
        with np.errstate(all="ignore"):
            return _create_constant(float(OPERATIONS[operation].compute_float(*constants)))
    require_at_most(sum(map(len, operands)) + 1, MAX_STEPS, "steps", "simplify it")
    return (*(step for operand in operands for step in operand), Step(operation))


def _reduce_operands(operation: str, *operands: Formula) -> Formula:
    return reduce(partial(_apply_operation, operation), operands)


def _build_quotient(dividend: Formula, divisor: Formula) -> Formula:
    if get_constant(divisor) is None or get_constant(dividend) is not None:
        return _apply_operation("divide", dividend, divisor)
    return _apply_operation("multiply", dividend, _apply_operation("divide", _create_constant(1.0), divisor))


def _build_power(base: Formula, exponent: Formula) -> Formula:
    """Small integer and half-integer powers expand to operations that the generated C supports."""
    power = get_constant(exponent)
    if not power or abs(power) > MAX_EXPANDED_POWER or power % 0.5:
        return _apply_operation("pow", base, exponent)
    if power < 0:
        return _build_quotient(_create_constant(1.0), _build_power(base, _create_constant(-power)))
    if power % 1:
        return _build_power(_apply_operation("sqrt", base), _create_constant(2 * power))
    if power == 1:
        return base
    even_power = _apply_operation("square", _build_power(base, _create_constant(power // 2)))
    return _apply_operation("multiply", even_power, base) if power % 2 else even_power


def _build_hypot(*operands: Formula) -> Formula:
    squares = (_apply_operation("square", operand) for operand in operands)
    return _apply_operation("sqrt", _reduce_operands("add", *squares))


def _build_log2(operand: Formula) -> Formula:
    is_column = len(operand) == 1 and operand[0].operation == COLUMN
    return (operand[0].replace(operation="log2_column"),) if is_column else _apply_operation("log2", operand)


def _build_log(operand: Formula, base: Formula | None = None) -> Formula:
    return _build_quotient(_build_log2(operand), _build_log2(base or _create_constant(math.e)))


class Function(NamedTuple):
    build_formula: Callable[..., Formula]
    min_arguments: int = 1
    max_arguments: float = 1


FUNCTIONS = {
    **{
        name: Function(partial(_apply_operation, name), OPERATIONS[name].arity, OPERATIONS[name].arity)
        for name in ("abs", "sqrt", *HOST_FUNCTIONS)
    },
    "min": Function(partial(_reduce_operands, "min"), 2, math.inf),
    "max": Function(partial(_reduce_operands, "max"), 2, math.inf),
    "hypot": Function(_build_hypot, 2, math.inf),
    "log2": Function(_build_log2),
    "log": Function(_build_log, 1, 2),
    "ln": Function(_build_log),
    "log10": Function(lambda operand: _build_log(operand, _create_constant(10.0))),
    "log1p": Function(lambda operand: _build_log(_apply_operation("add", operand, _create_constant(1.0)))),
    "pow": Function(_build_power, 2, 2),
}
CONSTANTS = {"pi": math.pi, "e": math.e}
ADDITIVE_OPERATORS = {"+": partial(_apply_operation, "add"), "-": partial(_apply_operation, "subtract")}
MULTIPLICATIVE_OPERATORS: dict[str, Callable[..., Formula]] = {
    "*": partial(_apply_operation, "multiply"),
    "/": _build_quotient,
    "%": partial(_apply_operation, "fmod"),
}

QUOTED_NAME = r'"(?:[^"]|"")*"|`(?:[^`]|``)*`'
NUMERAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
TOKEN = re.compile(rf"{QUOTED_NAME}|{NUMERAL}(?![\w.])|[\w.]+|\*\*|\S")
DEFINITION = re.compile(rf"\s*({QUOTED_NAME}|[^=]*)\s*=(.*)", re.DOTALL)
END_TOKEN = ""
QUOTING_HINT = 'put names that hold spaces or signs in quotes, as in "temp (C)"'


def parse_definition(text: str, columns: Mapping[str, Formula]) -> tuple[str, Formula]:
    """The name and formula in `text` (NAME=EXPRESSION). `columns` has the formula of each known column."""
    require_at_most(len(text), MAX_EXPRESSION_CHARACTERS, "characters in a --feature", "shorten it")
    try:
        match = DEFINITION.fullmatch(text)
        if not match or not (name := unquote_name(match[1].strip())):
            raise TinyforestError("it has no name: write it like power=volts*amps")
        formula = parse_formula(match[2], columns)
        if get_constant(formula) is not None:
            raise TinyforestError(f"it uses no column: {QUOTING_HINT}")
    except TinyforestError as error:
        raise TinyforestError(f"--feature {text!r}: {error}") from None
    return name, formula


def parse_formula(text: str, columns: Mapping[str, Formula]) -> Formula:
    """The formula of the expression `text`. `columns` has the formula of each known column."""
    return _Parser(text, columns).parse_formula()


def parse_signals(names: Sequence[str], definitions: Sequence[str]) -> tuple[dict[str, Formula], list[str]]:
    """The formula of each column in `names` and of the `definitions`, and the names that those define."""
    formulas: dict[str, Formula] = {name: (Step(COLUMN, float(index)),) for index, name in enumerate(names)}
    defined_names: dict[str, None] = {}
    for text in definitions:
        name, formula = parse_definition(text, formulas)
        formulas[name], defined_names[name] = formula, None
    return formulas, list(defined_names)


def unquote_name(token: str) -> str:
    return token[1:-1].replace(2 * token[0], token[0]) if re.fullmatch(QUOTED_NAME, token) else token


def _create_syntax_error(token: str) -> TinyforestError:
    if token == END_TOKEN:
        return TinyforestError("unexpected end of expression: add the missing value or parenthesis")
    return TinyforestError(f"unexpected {token!r}: check the operators, and {QUOTING_HINT}")


class _Parser:
    """A recursive descent parser."""

    def __init__(self, text: str, columns: Mapping[str, Formula]) -> None:
        self._tokens = [END_TOKEN, *reversed(TOKEN.findall(text))]  # a stack: the next token is last
        self._columns = columns
        self._depth = -1

    def parse_formula(self) -> Formula:
        formula = self._parse_sum()
        self._expect_token(END_TOKEN)
        return formula

    def _accept_token(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in tokens else None

    def _expect_token(self, expected: str) -> None:
        if (token := self._tokens.pop()) != expected:
            raise _create_syntax_error(token)

    def _parse_sum(self) -> Formula:
        formula = self._parse_product()
        while operator := self._accept_token(*ADDITIVE_OPERATORS):
            formula = ADDITIVE_OPERATORS[operator](formula, self._parse_product())
        return formula

    def _parse_product(self) -> Formula:
        formula = self._parse_factor()
        while operator := self._accept_token(*MULTIPLICATIVE_OPERATORS):
            formula = MULTIPLICATIVE_OPERATORS[operator](formula, self._parse_factor())
        return formula

    def _parse_factor(self) -> Formula:
        self._depth += 1
        require_at_most(self._depth, MAX_EXPRESSION_DEPTH, "levels of nesting", "simplify it")
        if sign := self._accept_token(*ADDITIVE_OPERATORS):
            formula = (
                _apply_operation("negate", self._parse_factor()) if sign == "-" else self._parse_factor()
            )
        else:
            formula = self._parse_atom()
            if self._accept_token("**", "^"):
                formula = _build_power(formula, self._parse_factor())
        self._depth -= 1
        return formula

    def _parse_atom(self) -> Formula:
        token = self._tokens.pop()
        if token == "(":
            formula = self._parse_sum()
            self._expect_token(")")
            return formula
        if re.fullmatch(NUMERAL, token):
            return _create_constant(float(token))
        if not re.fullmatch(rf"{QUOTED_NAME}|[\w.]+", token):
            raise _create_syntax_error(token)
        return self._parse_call(token) if self._accept_token("(") else self._resolve_name(unquote_name(token))

    def _parse_call(self, name: str) -> Formula:
        if name not in FUNCTIONS:
            raise TinyforestError(
                f"there is no function {name!r}: use {', '.join(FUNCTIONS)}; or {QUOTING_HINT}"
            )
        arguments = [self._parse_sum()]
        while self._accept_token(","):
            arguments.append(self._parse_sum())
        self._expect_token(")")
        build_formula, min_count, max_count = FUNCTIONS[name]
        if not min_count <= len(arguments) <= max_count:
            raise TinyforestError(f"{name} cannot take {len(arguments)} arguments: give it {min_count}")
        return build_formula(*arguments)

    def _resolve_name(self, name: str) -> Formula:
        if name in self._columns:
            return self._columns[name]
        if name in CONSTANTS:
            return _create_constant(CONSTANTS[name])
        matches = get_close_matches(name, list(self._columns), 1)
        hint = f"did you mean {matches[0]!r}? Also, " if matches else "check its spelling, and "
        raise TinyforestError(f"there is no input column {name!r}: {hint}{QUOTING_HINT}")
