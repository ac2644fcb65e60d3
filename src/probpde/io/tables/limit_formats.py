"""Cells of an .xlsx file that hold a plain number, and whose format shows it as a limit, such as <0.5."""

import re
from xml.etree import ElementTree

from probpde.io.tables.formula_cells import XML_PREFIX, CellTexts, parse_column_letters

# A literal sign before the digits, in a format with a single section. A condition such as [<0.5] has a bracket.
_LIMIT_FORMAT = re.compile(r'["\\]?([<>≤≥])[^;\[]*[0#G][^;]*')
_CELL_TAG = re.compile(rb"<%bc\s[^>]*>" % XML_PREFIX)
_STYLE_INDEX = re.compile(rb'\ss="([0-9]{1,8})"')
_REFERENCE = re.compile(rb'\sr="([A-Z]{1,3})([0-9]{1,8})"')


def find_limit_signs(styles_xml: bytes, sheet_xml: bytes) -> CellTexts:
    """Return the sign that the number format puts before each such cell of a sheet."""
    styles = ElementTree.fromstring(styles_xml)
    signs_by_format = {
        element.get("numFmtId"): match[1]
        for element in styles.iterfind("{*}numFmts/{*}numFmt")
        if (match := _LIMIT_FORMAT.fullmatch(element.get("formatCode", "")))
    }
    if not signs_by_format:
        return {}
    signs_by_style = [signs_by_format.get(style.get("numFmtId")) for style in styles.iterfind("{*}cellXfs/{*}xf")]
    signs: CellTexts = {}
    for tag in _CELL_TAG.findall(sheet_xml):
        style = _STYLE_INDEX.search(tag)
        reference = _REFERENCE.search(tag)
        if style and reference and (sign := signs_by_style[int(style[1])]):
            signs[int(reference[2]) - 1, parse_column_letters(reference[1].decode()) - 1] = sign
    return signs
