"""The text of `probpde compare`."""

import math
from collections.abc import Iterator, Mapping

from probpde.errors import format_names
from probpde.inference.comparison import MAX_PARETO_K, ModelScore
from probpde.report.text import format_columns, wrap_text

_HEADERS = ("", "log evidence", "probability", "LOO rank", "LOO elpd", "difference")
_UNVERIFIED_MARK = " (NOT VERIFIED)"


def format_comparison(scores: Mapping[str, ModelScore]) -> str:
    rows = [list(_HEADERS)]
    for name, score in scores.items():
        rows.append(
            [
                name if score.verified else name + _UNVERIFIED_MARK,
                _format_with_error(score.log_evidence, score.log_evidence_error),
                _format_number(score.probability, ".3f"),
                _format_number(score.loo_rank, ".0f"),
                _format_number(score.elpd_loo, ".2f"),
                _format_with_error(score.elpd_difference, score.elpd_difference_error),
            ]
        )
    return "\n\n".join([format_columns(rows), *map(wrap_text, _iterate_notes(scores))])


def _format_number(number: float, format_spec: str) -> str:
    return "-" if math.isnan(number) else format(number, format_spec)


def _format_with_error(number: float, error: float) -> str:
    return _format_number(number, ".2f") + (f" ± {max(error, 0.01):.2f}" if error > 0 else "")


def _iterate_notes(scores: Mapping[str, ModelScore]) -> Iterator[str]:
    if names := [name for name, score in scores.items() if math.isnan(score.log_evidence)]:
        yield f"No evidence for {format_names(names)}: the sampler gives none."
    if names := [name for name, score in scores.items() if math.isnan(score.elpd_loo)]:
        yield (
            f"No LOO for {format_names(names)}: an earlier release stored no log likelihood, and neither does a very "
            "long record."
        )
    for name, score in scores.items():
        if score.unreliable_count > 0:
            yield (
                f"The LOO of {name} is unreliable at {score.unreliable_count:,.0f} of the measurements (Pareto k above "
                f"{MAX_PARETO_K})."
            )
    if names := [name for name, score in scores.items() if not score.verified]:
        yield f"NOT VERIFIED, do not rely on the scores of {format_names(names)}."
