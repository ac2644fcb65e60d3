"""Reading the TOML of a problem file, including files that editors and word processors have altered."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from probpde.errors import InputError, truncate_text
from probpde.io.text import read_text

_MAX_DOCUMENT_BYTES = 2_000_000

_TYPOGRAPHIC_TO_ASCII = str.maketrans("“”„‘’−–\u00a0\u202f\u3000", '"""\'\'--   ')
# A pattern for each likely mistake in the invalid line, with its hint. The first that matches is shown.
_HINT_BY_PATTERN = {
    r"\\": "Write a path with / between directories",
    r'^[^"]*("[^"]*"[^"]*)*"[^"]*$': "Close the double quote",
    r"^\s*\[[^\[\]]*$|^\s*\[\[[^\]]*\]?\s*$": "Close the bracket",
    r"^[^=]*=\s*[-+]?\d+,\d": "Write decimals with a point",
    r'^[^"]*[=,\[]\s*[-+]?(\.\d|\d+\.(?!\d)|0\d)': "Write numbers like 0.5, 5 and 5.0, not .5, 05 and 5.",
    r"^[^\"#{\[]*=[^\"#{\[]*=": 'A boundary and its condition each go in double quotes, as in "x = 0" = "u = 1"',
    r'^\s*[^\s"=\[]*[^\x00-\x7f]': 'A name with letters beyond A to Z goes in double quotes, as in "κ" = 2',
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case",
    r"^[^=\[\]\"]*$": "Write key = value, or start a comment with #",
    r"\{[^}]*$": "Keep all that is between { and } on one line",
    r'"\s+"|\d\s+\d': "Put commas between the items of a list",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_DOCUMENT_BYTES)
    # A file that is valid without translation keeps the curly quotes in its title.
    with suppress(ValueError, RecursionError):
        return tomllib.loads(text)
    text = text.translate(_TYPOGRAPHIC_TO_ASCII)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: this is not valid TOML: its brackets are nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: this is not valid TOML: {_explain_syntax_error(str(error), text)}") from None


def _explain_syntax_error(cause: str, text: str) -> str:
    """Return tomllib's message `cause`, followed by the invalid line of `text` and a hint."""
    if text.startswith("{\\rtf"):
        return "it was saved as rich text. Save it as plain text"
    line_match = re.search(r"at line (\d+)", cause)
    # Without a line number, the error is at the end of the document.
    line = text.split("\n")[int(line_match[1]) - 1] if line_match else text.rstrip().rpartition("\n")[2]
    line = line.strip()
    if re.match("Cannot (overwrite|declare)|Duplicate", cause):
        hint = "Give each key and each [table] once; only [[data]] can be repeated"
    else:
        matching_hints = (hint for pattern, hint in _HINT_BY_PATTERN.items() if re.search(pattern, line[:300]))
        hint = next(matching_hints, "Formulas and boundaries go in double quotes")
    return f"{truncate_text(cause, 150)}, in `{truncate_text(line, 80)}`. {hint}"
