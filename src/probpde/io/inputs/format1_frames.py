"""The DataFrames in an archive of format 1, which stored them as CSV files without marking them as such."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from probpde.io.tables.headers import is_comment
from probpde.io.tables.numbers import is_number, is_value

# How pandas writes a float, which differs from how it writes an integer or a label such as 007.
_FLOAT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?e[-+]\d+|-?(0|[1-9]\d*)\.(0|\d*[1-9])|")
_TIMEDELTA = re.compile(r"-?\d+ days( \+?[\d:.]+)?|")


def restore_frame(content: bytes, decimal: str | None) -> Any:
    """Return the DataFrame that `content` was written from, or None if it could be a file of the user's.

    The rules for text files would take labels such as #A for comments, and numeric headers for data.
    """
    import pandas as pd

    try:
        header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
        columns = list(zip(*rows, strict=True))
    except ValueError, csv.Error:
        return None
    # TOML cannot state a null `decimal`, so only a DataFrame has one.
    if len(columns) != len(header) or (decimal is not None and not _is_simple_table(header, rows)):
        return None
    frame = pd.DataFrame({index: _restore_column(cells) for index, cells in enumerate(columns)})
    return frame.set_axis(header, axis=1)


def _is_simple_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    has_header = not all(map(is_number, header)) or list(header) == list(map(str, range(len(header))))
    return has_header and not any(map(is_comment, (header, *rows))) and all(any(map(is_value, row)) for row in rows)


def _restore_column(cells: Sequence[str]) -> Any:
    import pandas as pd

    if all(map(_FLOAT.fullmatch, cells)):
        return [float(cell or "nan") for cell in cells]
    return pd.to_timedelta(cells, errors="coerce") if all(map(_TIMEDELTA.fullmatch, cells)) else cells
