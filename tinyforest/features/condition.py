"""Parses the text of --active: comparisons of formulas, joined by `and` and `or`."""

import re
from collections.abc import Mapping
from itertools import accumulate, product
from typing import NamedTuple

from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import MAX_EXPRESSION_CHARACTERS, MAX_EXPRESSION_DEPTH, require_at_most
from tinyforest.data.names import truncate_text
from tinyforest.features.formula import (
    ADDITIVE_OPERATORS,
    COLUMN,
    QUOTED_NAME,
    TOKEN,
    Formula,
    get_constant,
    parse_formula,
    unquote_name,
)

MAX_COMPARISONS = 32  # after the expansion of parentheses
MIRRORED_OPERATORS = {">": "<", ">=": "<=", "<": ">", "<=": ">=", "==": "==", "!=": "!="}
CONDITION_TOKEN = re.compile(rf"{QUOTED_NAME}|[<>=!]=|&&|\|\||{TOKEN.pattern}")
AND_TOKENS, OR_TOKENS = ("and", "&&"), ("or", "||")
EXAMPLE = "write it like 'rpm > 100'"

type Tokens = list[str]


class ParsedComparison(NamedTuple):
    """`operand` `operator` `threshold`. A str names a window feature; a compound formula has threshold 0."""

    operand: Formula | str
    operator: str
    threshold: float


type Clauses = list[list[ParsedComparison]]  # true if every comparison of any one clause is


def parse_condition(text: str, columns: Mapping[str, Formula], has_windows: bool) -> Clauses:
    """The clauses of `text`. `columns` has each signal's formula; SIGNAL.NAME needs `has_windows`."""
    require_at_most(len(text), MAX_EXPRESSION_CHARACTERS, "characters in --active", "shorten it")
    try:
        tokens = CONDITION_TOKEN.findall(text)
        require_at_most(
            max(_get_depths(tokens), default=0), MAX_EXPRESSION_DEPTH, "levels of nesting", "simplify it"
        )
        clauses = _ConditionParser(columns, has_windows).parse_disjunction(tokens)
        if (
            len(clauses) > 1
            and len({isinstance(each.operand, str) for clause in clauses for each in clause}) > 1
        ):
            raise TinyforestError(
                "readings and window features cannot be mixed in a condition with 'or': use one kind"
            )
    except TinyforestError as error:
        raise TinyforestError(f"--active {truncate_text(text)!r}: {error}") from None
    return clauses


def _get_depths(tokens: Tokens) -> list[int]:
    """The number of open parentheses after each token."""
    return list(accumulate((token == "(") - (token == ")") for token in tokens))


def _split_tokens(tokens: Tokens, separators: tuple[str, ...]) -> tuple[list[Tokens], Tokens]:
    """The parts between the `separators` that are outside parentheses, and those separators."""
    indices = [i for i, depth in enumerate(_get_depths(tokens)) if not depth and tokens[i] in separators]
    parts = [tokens[start + 1 : stop] for start, stop in zip([-1, *indices], [*indices, None], strict=True)]
    return parts, [tokens[index] for index in indices]


def _limit_size(clauses: Clauses) -> Clauses:
    require_at_most(sum(map(len, clauses)), MAX_COMPARISONS, "comparisons", "simplify it")
    return clauses


class _ConditionParser(NamedTuple):
    columns: Mapping[str, Formula]
    has_windows: bool

    def parse_disjunction(self, tokens: Tokens) -> Clauses:
        parts, _ = _split_tokens(tokens, OR_TOKENS)
        return _limit_size([clause for part in parts for clause in self._parse_conjunction(part)])

    def _parse_conjunction(self, tokens: Tokens) -> Clauses:
        clauses: Clauses = [[]]
        for part in _split_tokens(tokens, AND_TOKENS)[0]:
            clauses = _limit_size(
                [first + second for first, second in product(clauses, self._parse_chain(part))]
            )
        return clauses

    def _parse_chain(self, tokens: Tokens) -> Clauses:
        """A condition in parentheses, a comparison, or a chain of them such as 1 < x < 2."""
        sides, operators = _split_tokens(tokens, tuple(MIRRORED_OPERATORS))
        if operators:
            return [list(map(self._parse_comparison, sides[:-1], operators, sides[1:], strict=True))]
        depths = _get_depths(tokens)
        if len(tokens) > 1 and min(depths[:-1]) > 0 and not depths[-1]:
            return self.parse_disjunction(tokens[1:-1])
        if any(depths[-1:]):
            raise TinyforestError("its parentheses do not match: add the missing one")
        raise TinyforestError(f"a part has none of {' '.join(MIRRORED_OPERATORS)}: {EXAMPLE}")

    def _parse_comparison(self, left_tokens: Tokens, operator: str, right_tokens: Tokens) -> ParsedComparison:
        left, right = self._parse_operand(left_tokens), self._parse_operand(right_tokens)
        if not isinstance(left, str) and get_constant(left) is not None:
            left, operator, right = right, MIRRORED_OPERATORS[operator], left
        threshold = None if isinstance(right, str) else get_constant(right)
        if threshold is not None and (isinstance(left, str) or get_column(left) is not None):
            return ParsedComparison(left, operator, threshold)
        if isinstance(left, str) or isinstance(right, str):
            raise TinyforestError(
                "a window feature can only be compared with a number, as in 'az.rms > 0.05'"
            )
        if get_constant(left) is not None:
            raise TinyforestError(f"a comparison uses no column: {EXAMPLE}")
        return ParsedComparison(ADDITIVE_OPERATORS["-"](left, right), operator, 0.0)

    def _parse_operand(self, tokens: Tokens) -> Formula | str:
        for name in map(unquote_name, tokens):
            if name not in self.columns and name.startswith(tuple(f"{signal}." for signal in self.columns)):
                if not self.has_windows:
                    raise TinyforestError(f"{name!r} is not a column, and window features need --window")
                if len(tokens) > 1:
                    raise TinyforestError(
                        f"compare {name!r} directly with a number, or compute a signal with --feature"
                    )
                return name
        return parse_formula(" ".join(tokens), self.columns)


def get_column(formula: Formula) -> int | None:
    """The column index, if `formula` is a single unmodified column."""
    return int(formula[0].value) if len(formula) == 1 and formula[0].operation == COLUMN else None
