"""Reading and decoding of input files, within size limits."""

import difflib
from contextlib import suppress
from pathlib import Path

from probpde.errors import InputError, truncate_text

MAX_FILE_BYTES = 100_000_000
_MAX_ROW_COUNT = 2_000_000
_MAX_CELL_COUNT = 20_000_000

# Byte-order marks of concatenated files, zero-width characters copied from web pages, and the DOS end-of-file marker.
_INVISIBLE_CHARACTERS = "\ufeff\u200b\u200e\u200f\x1a"
_BYTE_ORDER_MARK_BYTES = b"\xef\xbb\xbf\xfe\xff"
# A file with more control characters than this among its first 1,000 characters is binary.
_MAX_CONTROL_CHARACTER_COUNT = 5


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return the content of `path`. Raise `InputError` if it is unreadable or longer than `max_bytes`."""
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the limit applies to the bytes read.
            content = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {truncate_text(str(path), 300)}: {cause}; {_build_path_hint(path)}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes / 1e6:.0f} MB; keep only the part that is needed")
    return content


def _build_path_hint(path: Path) -> str:
    # In double quotes, TOML reads the \n of "data\new.csv" as a newline.
    if "\\" in path.name or not str(path).isprintable():
        return "write the path with / between directories"
    with suppress(OSError):
        siblings = [entry.name for entry in path.parent.iterdir() if entry.is_file() and entry != path]
        by_lower_case = {name.lower(): name for name in siblings}
        matches = difflib.get_close_matches(path.name.lower(), by_lower_case, n=1, cutoff=0.75)
        if matches:
            return f"check the name and the directory, which holds '{by_lower_case[matches[0]]}'"
    return "check the name and the directory"


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, max_bytes), path.name)


def decode_text(content: bytes, file_name: str) -> str:
    """Return `content` with LF line endings and without invisible characters.

    The encoding is that of the byte-order mark if there is one, else UTF-8 if it is valid, else Windows-1252.
    """
    if len(content) < 4 and not content.strip(_BYTE_ORDER_MARK_BYTES):
        return ""  # UnicodeDammit would log a warning.
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        from bs4.dammit import UnicodeDammit

        text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    if _is_binary(text):
        raise InputError(f"{file_name} is not text in a known encoding; unpack it if it is packed, or save it as UTF-8")
    for character in _INVISIBLE_CHARACTERS:
        text = text.replace(character, "")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", " ")


def _is_binary(text: str) -> bool:
    # Later NUL characters are padding.
    control_count = sum("\0" < character < "\t" for character in text[:1000])
    return "\0" in text[:20] or control_count > _MAX_CONTROL_CHARACTER_COUNT


def validate_table_size(name: str, row_count: int, column_count: int = 1) -> None:
    if row_count > _MAX_ROW_COUNT:
        raise InputError(
            f"{name} has {row_count:,} rows and the limit is {_MAX_ROW_COUNT:,}; subsample or average the measurements"
        )
    if row_count * column_count > _MAX_CELL_COUNT:
        raise InputError(
            f"{name} spans {row_count:,} rows and {column_count:,} columns, and the limit is {_MAX_CELL_COUNT:,} "
            "cells; delete the columns that are not needed, and any stray cell far from the rest"
        )
