"""The base class of results, and the steps that every public computation shares."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from probpde.api.printing import Printable
from probpde.errors import ProbpdeWarning, ResultWarning, SolveError, UnresolvedError, WarningCode, is_verified

_PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"


class Result(Printable):
    warnings: Sequence[ResultWarning]

    @property
    def verified(self) -> bool:
        """Whether the numerical checks passed, and the model does not misfit a stated noise grossly."""
        return is_verified(self.warnings)


def finalise_result[AnyResult: Result](result: AnyResult, *, strict: bool) -> AnyResult:
    """Raise `UnresolvedError` if `strict` and `result` is not verified; otherwise emit its warnings and return it."""
    if strict and not result.verified:
        messages = [warning.message for warning in result.warnings if warning.code == WarningCode.UNRESOLVED]
        raise UnresolvedError(" ".join(messages), result)
    emit_warnings(result)
    return result


def emit_warnings(result: Result) -> None:
    """Emit each warning as a `ProbpdeWarning`, attributed to the line that called into this package."""
    for result_warning in result.warnings:
        warning = ProbpdeWarning(f"{result_warning.code}: {result_warning.message}")
        warning.code = result_warning.code
        warnings.warn(warning, skip_file_prefixes=(_PACKAGE_PREFIX,))


@contextmanager
def configure_solvers() -> Iterator[None]:
    """Limit BLAS to one thread, and convert a `SolveError` into an `UnresolvedError`."""
    try:
        # The matrices are small: more threads gain little on them, and on a busy machine they wait for each other.
        with threadpool_limits(1, user_api="blas"):
            yield
    except SolveError as error:
        raise UnresolvedError(f"No solution was found: {error}.") from error
