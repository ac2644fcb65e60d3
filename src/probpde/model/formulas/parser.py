"""Parsing of a formula into a Python syntax tree that contains only arithmetic, logical operators and calls.

Every name, number and quoted text is replaced by a placeholder before Python's parser runs. So `lambda` and `κ` are
ordinary names, and the tree cannot contain a Python keyword, attribute or literal. Nothing is executed.
"""

import ast
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from probpde.errors import InputError, truncate_text

_MAX_FORMULA_LENGTH = 10_000
_MAX_NESTING_DEPTH = 50

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[^\W\d]\w*)
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<operator>\*\*|[<>=!]=|[-+*/^()\[\],<>=≤≥≠])
      | (?P<other>\S)""",
    re.VERBOSE,
)
# The typographic variants of ASCII characters that word processors and papers use.
_TO_ASCII = str.maketrans("−–×·⋅∗÷‘’“”（），＝\u200b\ufeff", "--****/''\"\"(),=  ")
_PYTHON_OPERATORS = {"^": "**", "=": "==", "≤": "<=", "≥": ">=", "≠": "!="}
# The hint in the error message, for each group of invalid characters.
_HINTS = {
    "⁰¹²³⁴⁵⁶⁷⁸⁹⁻": "write a power with ^, as in x^2",
    "₀₁₂₃₄₅₆₇₈₉": "write plain digits, as in k1",
    "&|!~": "join conditions with and, or and not, and write abs(x) for |x|",
    "{}": "use round brackets",
    "'′∂": "write a derivative as u_x or diff(k*u_x, x), and close the quotes around a label",
    "∇∆": "write grad(u), div(k*grad(u)) or laplace(u)",
    "√": "write sqrt(x)",
    "∫": "write integral(f, x, a, b)",
    "?:": "write where(condition, a, b)",
    ";": "give several equations as a list, and separate arguments with commas",
    "%°": "leave units out",
    "\\$": "write plain text such as k*u_xx/2, not LaTeX",
    ".": "write functions and products without a dot, as in sin(x)*y",
}
_POSITION_MARKER = ">>>"
_EXCERPT_RADIUS = 30
_KEYWORDS = ("and", "or", "not")


@dataclass(frozen=True)
class Token:
    kind: str
    """One of number, name and text."""
    text: str


@dataclass(frozen=True)
class SyntaxTree:
    root: ast.expr
    tokens: dict[str, Token]
    """By placeholder. Every `ast.Name` in the tree is a placeholder."""
    formula: str
    source_positions: list[int]
    """For each character of the generated Python source, the index in `formula` at which its token starts."""

    @contextmanager
    def locate_errors(self, node: ast.expr) -> Iterator[None]:
        """Add the position of `node` to any `InputError` raised in the block that has no position yet."""
        try:
            yield
        except InputError as error:
            if _POSITION_MARKER in str(error) or not hasattr(node, "col_offset"):
                raise
            raise _build_error(self.formula, self.source_positions[node.col_offset], str(error)) from None

    def get_token(self, node: ast.expr) -> Token | None:
        return self.tokens[node.id] if isinstance(node, ast.Name) else None

    def get_name(self, node: ast.expr) -> str | None:
        token = self.get_token(node)
        return token.text if token and token.kind == "name" else None


def is_name(text: str) -> bool:
    match = _TOKEN.fullmatch(text.translate(_TO_ASCII))
    return bool(match and match.lastgroup == "name" and text.isidentifier() and text not in _KEYWORDS)


def parse_formula(formula: str) -> SyntaxTree:
    if len(formula) > _MAX_FORMULA_LENGTH:
        raise InputError(
            f"the formula has {len(formula):,} characters and the limit is {_MAX_FORMULA_LENGTH:,}; "
            "name its parts in [define], or put measured values in [tables]"
        )
    source, tokens, source_positions = _generate_source(formula)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = ast.parse(source, mode="eval").body
    except SyntaxError as error:
        offset = min(error.offset or len(source), len(source))
        raise _build_error(formula, source_positions[offset - 1], "something is missing or out of place") from None
    except RecursionError, MemoryError:
        raise InputError("the formula is nested too deeply; name its parts in [define]") from None
    return SyntaxTree(root, tokens, formula, source_positions)


def _generate_source(formula: str) -> tuple[str, dict[str, Token], list[int]]:
    """Tokenise `formula`, and return its Python source with the `tokens` and `source_positions` of a `SyntaxTree`."""
    source = ""
    tokens: dict[str, Token] = {}
    source_positions: list[int] = []
    open_brackets: list[int] = []
    follows_operand = False
    for match in _TOKEN.finditer(formula.translate(_TO_ASCII)):
        kind = match.lastgroup
        text = match.group()
        if kind == "other" or (kind == "name" and not text.isidentifier()):
            offset = next((index for index in range(len(text)) if not text[: index + 1].isidentifier()), 0)
            raise _build_error(formula, match.start() + offset, _describe_invalid_character(text[offset]))
        is_operand = kind != "operator" and text not in _KEYWORDS
        if is_operand and follows_operand:
            raise _build_error(formula, match.start(), "an operator is missing; write a product with *, as in 2*x")
        follows_operand = is_operand or text in ")]"
        if is_operand:
            assert kind is not None
            python_token = f"_{len(tokens)}"
            tokens[python_token] = Token(kind, _extract_label(formula, match) if kind == "text" else text)
        else:
            python_token = _PYTHON_OPERATORS.get(text, text)
            _track_brackets(formula, match.start(), text, open_brackets)
        source += python_token + " "
        source_positions += [match.start()] * (len(python_token) + 1)
    if not source:
        raise InputError("the formula is empty; write one, or leave the key out")
    if open_brackets:
        raise _build_error(formula, open_brackets[-1], "the brackets do not match; close this one")
    return source, tokens, source_positions


def _extract_label(formula: str, match: re.Match[str]) -> str:
    """Return quoted text with its original dashes and symbols, normalised to NFC like the cells of a table."""
    return unicodedata.normalize("NFC", formula[match.start() + 1 : match.end() - 1])


def _track_brackets(formula: str, position: int, operator: str, open_brackets: list[int]) -> None:
    """Update `open_brackets`, the stack of positions of unclosed brackets, for the `operator` at `position`."""
    if operator in "([":
        open_brackets.append(position)
        if len(open_brackets) > _MAX_NESTING_DEPTH:
            cause = f"brackets are nested more than {_MAX_NESTING_DEPTH} deep; name the inner parts in [define]"
            raise _build_error(formula, position, cause)
    elif operator in ")]":
        opening = formula[open_brackets.pop()].translate(_TO_ASCII) if open_brackets else ""
        if opening + operator not in ("()", "[]"):
            raise _build_error(formula, position, "the brackets do not match; remove this one, or open it")


def _describe_invalid_character(character: str) -> str:
    printable = character if character.isprintable() else unicodedata.name(character, ascii(character)[1:-1])
    hint = next((hint for characters, hint in _HINTS.items() if character in characters), "remove it")
    return f"'{printable}' has no meaning in a formula; {hint}"


def _build_error(formula: str, position: int, cause: str) -> InputError:
    """Return an error that quotes the part of `formula` around the index `position`."""
    line = re.sub(r"\s", " ", formula)
    start = max(0, position - _EXCERPT_RADIUS)
    ellipsis = "..." if start else ""
    before = truncate_text(line[start:position])
    after = truncate_text(line[position:], _EXCERPT_RADIUS)
    excerpt = " ".join(f"{ellipsis}{before}{_POSITION_MARKER}{after}".split())
    return InputError(f'{cause} (at character {position + 1} of "{excerpt}")')
