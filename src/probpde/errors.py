"""Exceptions, failure and warning codes, and helpers that format messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

NON_FINITE_HINT = (
    "look for a division by zero, a root or logarithm of a negative number, or a table called outside its rows"
)


class InputError(ValueError):
    """The problem or its data is invalid. The message names the key or file location, the cause and the fix."""


class SolveError(ArithmeticError):
    """The equations could not be solved at some parameter values."""


class UndefinedError(SolveError):
    """A formula evaluates to a non-finite value at some point."""


class BranchEndError(SolveError):
    """Continuation reached a fold or a bifurcation, so the branch does not exist at the target parameter values."""

    def __init__(self, path_fraction: float = 0.0) -> None:
        super().__init__("the solution ends at a fold")
        self.path_fraction = path_fraction
        """The fraction of the continuation path at which the branch ends."""


class DegenerateError(SolveError):
    """A solution has reached a value at which a denominator or a diffusion coefficient is zero."""


class SpuriousSolutionError(SolveError):
    """A solution of one discretisation has no counterpart on finer ones."""


class UnresolvedError(RuntimeError):
    """A result failed its checks. `result` holds what exists, or None if nothing does."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class FailureCode(StrEnum):
    """Why a check failed. Verification branches on these, never on the text of a message."""

    NOT_CONVERGING = auto()
    """Successive levels differ erratically. This is waived where the measurements do not see the difference."""
    TOLERANCE_NOT_MET = auto()
    NOT_UNIQUE = auto()
    INCOMPATIBLE_CONDITIONS = auto()
    UNRESOLVED_FEATURE = auto()
    UNRESOLVED_NONLINEARITY = auto()
    LARGE_RESIDUAL = auto()
    SINGULAR_BOUNDARY = auto()
    DIVERGING_OUTPUT = auto()
    SHOCK = auto()
    HIDDEN_GROWTH = auto()
    NEAR_FOLD = auto()
    UNCONFIRMED_FOLD = auto()
    ENGINE_MISMATCH = auto()
    SOLVE_FAILED = auto()
    INCOMPLETE_SEARCH = auto()
    UNEVEN_WEIGHTS = auto()
    INCOMPLETE_SAMPLE = auto()
    NOT_MIXED = auto()
    NOT_GAUSSIAN = auto()


@dataclass(frozen=True)
class CheckFailure:
    """A failed check of a solver or a sampler."""

    code: FailureCode
    message: str

    def __str__(self) -> str:
        return self.message


def has_code(failure: CheckFailure | None, code: FailureCode) -> bool:
    return failure is not None and failure.code == code


class WarningCode(StrEnum):
    """The values are public: they are stored in `summary.json`."""

    UNRESOLVED = "unresolved"
    UNIDENTIFIABLE = "unidentifiable"
    MULTIMODAL = "multimodal"
    SEVERAL_SOLUTIONS = "several-solutions"
    PRIOR_EDGE = "prior-edge"
    CORRELATED_NOISE = "correlated-noise"
    POOR_FIT = "poor-fit"
    COARSE_SOLVER = "coarse-solver"
    PLUG_IN = "plug-in"
    CAUTIOUS = "cautious"
    FAR_MISS = "far-miss"
    LITTLE_GAIN = "little-gain"
    UNTESTED = "untested"


@dataclass(frozen=True)
class ResultWarning:
    """A warning attached to a result. Only the code `unresolved` makes the result unverified."""

    code: WarningCode
    message: str


class ProbpdeWarning(UserWarning):
    """The category under which Python calls emit the warnings of a result. `code` is as in `summary.json`."""

    code: WarningCode


def is_verified(warnings: Iterable[ResultWarning]) -> bool:
    return all(warning.code != WarningCode.UNRESOLVED for warning in warnings)


def create_unsupported_error(feature: str) -> InputError:
    return InputError(f"this version of probpde does not support {feature}")


@contextmanager
def prefix_errors(key_path: str) -> Iterator[None]:
    """Prefix `key_path` to the message of any `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key_path}: {error}") from None


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return the hint that ends a message about `unknown_name`: the closest valid name, or else a list of them."""
    names_by_lower_case = {name.lower(): name for name in valid_names}
    if not names_by_lower_case:
        return "there are none to choose from"
    matches = difflib.get_close_matches(unknown_name.lower(), names_by_lower_case, n=1)
    if matches:
        return f"did you mean '{names_by_lower_case[matches[0]]}'?"
    return f"the choices are {format_names(names_by_lower_case.values())}"


def format_names(names: Iterable[str], max_count: int = 14) -> str:
    """Join the first `max_count` names with commas, truncating each so that the message fits in one paragraph."""
    truncated_names = [truncate_text(name, 30) for name in names]
    ellipsis = ", ..." if len(truncated_names) > max_count else ""
    return ", ".join(truncated_names[:max_count]) + ellipsis


def truncate_text(text: str, max_length: int = 60) -> str:
    """Truncate user input for a message, and escape its line breaks and other unprintable characters."""
    if len(text) > max_length:
        text = text[: max_length - 3] + "..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
