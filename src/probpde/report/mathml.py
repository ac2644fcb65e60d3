"""Formulas typeset as they were written, in MathML, which browsers render with no script and no network."""

import ast
import unicodedata
from contextlib import suppress
from enum import IntEnum, auto
from xml.etree.ElementTree import Element, tostring

from probpde.model.formulas import parser


class _Precedence(IntEnum):
    """From the loosest binding to the tightest."""

    COMPARISON = auto()
    SUM = auto()
    PRODUCT = auto()
    POWER = auto()
    ATOM = auto()


_SYMBOL_BY_OPERATOR: dict[type, str] = {
    ast.Add: "+",
    ast.UAdd: "+",
    ast.Sub: "−",
    ast.USub: "−",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "=",
    ast.NotEq: "≠",
    ast.Lt: "<",
    ast.LtE: "≤",
    ast.Gt: ">",
    ast.GtE: "≥",
}
_SYMBOL_BY_FUNCTION = {"grad": "∇", "div": "∇·", "laplace": "∇²"}
# A longer formula is unreadable when typeset, and is shown as text.
_MAX_TYPESET_LENGTH = 1000


def typeset_formula(formula: str) -> str:
    """Return a `<math>` element, in which all of the user's text is escaped."""
    if len(formula) > _MAX_TYPESET_LENGTH:
        content = _create_leaf("mtext", formula)
    else:
        tree = parser.parse_formula(formula)
        content = _Typesetter(tree).convert_node(tree.root)
    root = _create_element("math", content, displaystyle="true")
    return tostring(root, encoding="unicode", short_empty_elements=False)


def _create_element(tag: str, *children: Element, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.extend(children)
    return element


def _create_leaf(tag: str, text: str, **attributes: str) -> Element:
    element = Element(tag, attributes)
    element.text = text
    return element


def _create_row(*parts: Element | str) -> Element:
    """A string among `parts` is an operator."""
    children = [_create_leaf("mo", part) if isinstance(part, str) else part for part in parts]
    return _create_element("mrow", *children)


def _create_identifier(name: str) -> Element:
    """The text after an underscore becomes a subscript, and the name of a Greek letter becomes that letter."""
    base, _, subscript = name.partition("_")
    if base and subscript:
        return _create_element("msub", _create_identifier(base), _create_identifier(subscript))
    if len(name) > 1 and name[1:].isascii() and name[1:].islower():
        letter_case = "CAPITAL" if name[0].isupper() else "SMALL"
        letter = name.upper().replace("LAMBDA", "LAMDA")  # Unicode's spelling.
        with suppress(KeyError):
            name = unicodedata.lookup(f"GREEK {letter_case} LETTER {letter}")
    return _create_leaf("mi", name)


class _Typesetter:
    """Converts syntax nodes to MathML. The private methods return an element with its precedence."""

    def __init__(self, tree: parser.SyntaxTree) -> None:
        self._tree = tree

    def convert_node(self, node: ast.expr, min_precedence: _Precedence = _Precedence.COMPARISON) -> Element:
        """Return the element of `node`, in parentheses if it binds more loosely than `min_precedence`."""
        element, precedence = self._convert_expression(node)
        return element if precedence >= min_precedence else _create_row("(", element, ")")

    def join_nodes(
        self, nodes: list[ast.expr], separator: str = ",", min_precedence: _Precedence = _Precedence.COMPARISON
    ) -> Element:
        parts: list[Element | str] = []
        for node in nodes:
            parts += [separator, self.convert_node(node, min_precedence)]
        return _create_row(*parts[1:])

    def _convert_expression(self, node: ast.expr) -> tuple[Element, _Precedence]:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                first = self.convert_node(left, _Precedence.SUM)
                second = self.convert_node(right, _Precedence.PRODUCT)
                return _create_row(first, _SYMBOL_BY_OPERATOR[type(operator)], second), _Precedence.SUM
            case ast.BinOp(left, ast.Mult(), right):
                left_precedence = _Precedence.SUM if isinstance(left, ast.UnaryOp) else _Precedence.PRODUCT
                first = self.convert_node(left, left_precedence)
                second = self.convert_node(right, _Precedence.PRODUCT)
                starts_with_digit = next(second.itertext())[0].isdigit()
                separator = "·" if starts_with_digit else _create_element("mspace", width="0.2em")
                return _create_row(first, separator, second), _Precedence.PRODUCT
            case ast.BinOp(left, ast.Div(), right):
                return _create_element("mfrac", self.convert_node(left), self.convert_node(right)), _Precedence.POWER
            case ast.BinOp(left, _, right):
                base = self.convert_node(left, _Precedence.ATOM)
                return _create_element("msup", base, self.convert_node(right)), _Precedence.POWER
            case ast.UnaryOp(unary_operator, operand):
                symbol = _SYMBOL_BY_OPERATOR[type(unary_operator)]
                return _create_row(symbol, self.convert_node(operand, _Precedence.PRODUCT)), _Precedence.SUM
            case ast.BoolOp(boolean_operator, operands):
                symbol = _SYMBOL_BY_OPERATOR[type(boolean_operator)]
                return self.join_nodes(operands, symbol, _Precedence.SUM), _Precedence.COMPARISON
            case ast.Compare(left, comparisons, operands):
                parts: list[Element | str] = [self.convert_node(left, _Precedence.SUM)]
                for comparison, operand in zip(comparisons, operands, strict=True):
                    parts += [_SYMBOL_BY_OPERATOR[type(comparison)], self.convert_node(operand, _Precedence.SUM)]
                return _create_row(*parts), _Precedence.COMPARISON
            case ast.List(elements) | ast.Tuple(elements):
                return _create_row("[", self.join_nodes(elements), "]"), _Precedence.ATOM
            case ast.Call(function, arguments):
                return self._convert_call(self._tree.get_name(function) or "", arguments)
        return self._convert_token(node)

    def _convert_token(self, node: ast.expr) -> tuple[Element, _Precedence]:
        token = self._tree.get_token(node)
        assert token is not None
        if token.kind == "name":
            return _create_identifier(token.text), _Precedence.ATOM
        mantissa, _, exponent = token.text.lower().partition("e")
        if token.kind == "number" and exponent:
            exponent = str(int(exponent)).replace("-", "−")
            power = _create_element("msup", _create_leaf("mn", "10"), _create_leaf("mn", exponent))
            return _create_row(_create_leaf("mn", mantissa), "×", power), _Precedence.PRODUCT
        return _create_leaf("mn", token.text), _Precedence.ATOM

    def _convert_call(self, name: str, arguments: list[ast.expr]) -> tuple[Element, _Precedence]:
        match name, arguments:
            case "sqrt", [operand]:
                return _create_element("msqrt", self.convert_node(operand)), _Precedence.ATOM
            case "abs", [operand]:
                return _create_row("|", self.convert_node(operand), "|"), _Precedence.ATOM
            case (("grad" | "div" | "laplace"), [operand]):
                operator = _create_leaf("mi", _SYMBOL_BY_FUNCTION[name], mathvariant="normal")
                return _create_row(operator, self.convert_node(operand, _Precedence.ATOM)), _Precedence.PRODUCT
            case "dot", [_, _]:
                return self.join_nodes(arguments, "·", _Precedence.PRODUCT), _Precedence.SUM
            case "dn", [operand]:
                numerator = _create_row("∂", self.convert_node(operand, _Precedence.ATOM))
                denominator = _create_row("∂", _create_identifier("n"))
                return _create_element("mfrac", numerator, denominator), _Precedence.POWER
            case "diff", [operand, *coordinates]:
                operators = []
                for coordinate in coordinates:
                    denominator = _create_row("∂", self.convert_node(coordinate, _Precedence.ATOM))
                    operators.append(_create_element("mfrac", _create_row("∂"), denominator))
                return _create_row(*operators, self.convert_node(operand, _Precedence.ATOM)), _Precedence.PRODUCT
            case "integral", [operand, coordinate, start, stop]:
                limits = self.convert_node(start), self.convert_node(stop)
                operator = _create_element("msubsup", _create_leaf("mo", "∫"), *limits)
                integrand = self.convert_node(operand, _Precedence.PRODUCT)
                variable = self.convert_node(coordinate, _Precedence.ATOM)
                return _create_row(operator, integrand, _create_leaf("mtext", "\u2009d"), variable), _Precedence.SUM
            case "integral", [operand, ast.Compare(_, _, [region])]:
                operator = _create_element("msub", _create_leaf("mo", "∫"), self.convert_node(region))
                return _create_row(operator, self.convert_node(operand, _Precedence.PRODUCT)), _Precedence.SUM
        argument_list = _create_row("(", self.join_nodes(arguments), ")")
        return _create_row(_create_identifier(name), argument_list), _Precedence.ATOM
