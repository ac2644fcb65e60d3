"""`compare`, and the object that it returns."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from probpde.api.posterior import Posterior
from probpde.api.printing import Printable
from probpde.api.problem import PathLike
from probpde.api.saved_result import SavedResult
from probpde.errors import InputError, truncate_text
from probpde.inference.comparison import FitRecord, ModelScore, compare_fits
from probpde.report.comparison import format_comparison

if TYPE_CHECKING:
    import pandas as pd

type Fit = Posterior | SavedResult | PathLike


class Comparison(Printable):
    """The scores of several models of the same measurements, best first."""

    def __init__(self, scores: Mapping[str, ModelScore]) -> None:
        self._scores = scores
        self.verified = all(score.verified for score in scores.values())
        """Whether every fit is verified."""

    def summary(self) -> pd.DataFrame:
        """Return a row for each fit, in order of decreasing evidence. A score that is not available is NaN."""
        import pandas as pd

        return pd.DataFrame([asdict(score) for score in self._scores.values()], index=list(self._scores))

    def __repr__(self) -> str:
        return format_comparison(self._scores)


def compare(*fits: Fit, **named_fits: Fit) -> Comparison:
    """Rank fits of the same measurements by their evidence and by leave-one-out cross-validation.

    Each fit is a `Posterior`, a `SavedResult` or the output directory of one. A fit that is given by position is named
    by its directory, or else by its position. Fits of different measurements raise `InputError`.
    """
    pairs = [*((_get_default_name(fit, index), fit) for index, fit in enumerate(fits)), *named_fits.items()]
    if len(pairs) < 2:
        raise InputError(f"at least two results are needed for a comparison, not {len(pairs)}")
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name} is given twice; keep one")
    return Comparison(compare_fits([_read_fit(name, fit) for name, fit in pairs]))


def _get_default_name(fit: Fit, index: int) -> str:
    source = fit.output_directory if isinstance(fit, SavedResult) else fit
    return os.path.normpath(source) if isinstance(source, str | os.PathLike) else f"fit {index + 1}"


def _read_fit(name: str, fit: Fit) -> FitRecord:
    result = SavedResult(fit) if isinstance(fit, str | os.PathLike) else fit
    if not isinstance(result, Posterior | SavedResult):
        raise InputError(f"{name}: a posterior or its output directory is needed, not {truncate_text(repr(result))}")
    if isinstance(result, SavedResult) and result.command != "infer":
        raise InputError(f"{name} is a result of `{result.command}`; only results of `infer` can be compared")
    groups = result._groups
    measurements = groups["observed_data"].get_values("readings")
    constants = groups["constant_data"]
    # A coordinate may have this name too, but its values are floats.
    has_censoring = "censored" in constants.variables and constants.get_values("censored").dtype.kind == "i"
    return FitRecord(
        name=name,
        is_verified=result.verified,
        log_evidence=result.log_evidence,
        log_evidence_error=result.log_evidence_error,
        measurements=measurements,
        censoring=constants.get_values("censored") if has_censoring else np.zeros(len(measurements)),
        log_likelihood=groups["log_likelihood"].get_values("readings")[0] if "log_likelihood" in groups else None,
    )
