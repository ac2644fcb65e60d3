"""The example problems that come with the package. Their measurements are synthetic."""

import tomllib
from pathlib import Path
from typing import Any

from probpde.errors import InputError, suggest_name

_EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
_PROBLEM_FILE = "problem.toml"


def read_titles() -> dict[str, str]:
    """Return the title of each example, by name."""
    names = [path.parent.name for path in sorted(_EXAMPLES_DIRECTORY.glob(f"*/{_PROBLEM_FILE}"))]
    return {name: _read_example(name)["title"] for name in names}


def get_command(name: str) -> str:
    """Return the command that runs an example."""
    return "infer" if "data" in _read_example(name) else "solve"


def copy_example(name: str, output_directory: Path) -> Path:
    """Copy an example, and return the path of its problem file. A file that the user has changed is never replaced."""
    example_names = list(read_titles())
    if name not in example_names:
        raise InputError(f"there is no example '{name}'; {suggest_name(name, example_names)}")
    contents = {output_directory / path.name: path.read_bytes() for path in (_EXAMPLES_DIRECTORY / name).iterdir()}
    try:
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} exists and differs from the example; choose another directory")
        output_directory.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write to {output_directory}: {error.strerror}; choose another directory") from None
    return output_directory / _PROBLEM_FILE


def _read_example(name: str) -> dict[str, Any]:
    return tomllib.loads((_EXAMPLES_DIRECTORY / name / _PROBLEM_FILE).read_text(encoding="utf-8"))
