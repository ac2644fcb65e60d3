"""Reading the TOML of a problem file."""

import tomllib

import pytest

from probpde import InputError
from probpde.io.inputs.toml import read_toml

VALID_TOML = """title = "Wärme, 20 °C"
fields = ["T"]
equations = ["T_xx = -2"]

[domain]
x = [-1, 1]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text",
    [VALID_TOML, VALID_TOML.replace('["', "[“").replace('"]', "”]").replace(" = [", "\xa0= [").replace("-1", "–1")],
)
def test_read_toml_accepts_encodings_line_endings_and_typographic_characters(tmp_path, text, ending, encoding):
    (tmp_path / "rod.toml").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_toml(tmp_path / "rod.toml") == tomllib.loads(VALID_TOML)


def test_read_toml_keeps_curly_quotes_of_valid_file(tmp_path):
    (tmp_path / "rod.toml").write_text('title = "The “long” rod"', encoding="utf-8")
    assert read_toml(tmp_path / "rod.toml") == {"title": "The “long” rod"}


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ('file = "C:\\Users\\rod.csv"', "with / between"),
        ("k = 2,37", "decimals with a point"),
        ("k = .5", "like 0.5"),
        ("k = 2*pi", "double quotes"),
        ('k = "2*pi', "Close the double quote"),
        ('y = 0 = "T = 1"', "A boundary and its condition"),
        ("κ = 2", 'as in "κ" = 2'),
        ("periodic = True", "lower case"),
        ("x = [0, 2]", "once"),
        ("[domain]", "once"),
        ("[define", "Close the bracket"),
        ("a comment", "comment with #"),
        ("y = [0 1]", "commas between"),
    ],
)
def test_syntax_error_shows_line_and_hint(tmp_path, line, hint):
    (tmp_path / "rod.toml").write_text(f"{VALID_TOML}{line}\nz = 1\n", encoding="utf-8")
    with pytest.raises(InputError, match=f"rod.toml: .*line 7.*{hint}") as raised:
        read_toml(tmp_path / "rod.toml")
    assert f"`{line}`" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{\\rtf1\\ansi", "plain text"), ("a = " + "[" * 5000, "nested"), ("#" * 2_000_001, "limit of 2 MB")],
    ids=["rich text", "nesting", "size"],
)
def test_read_toml_rejects_rich_text_deep_nesting_and_large_files(tmp_path, text, message):
    (tmp_path / "rod.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_toml(tmp_path / "rod.toml")
