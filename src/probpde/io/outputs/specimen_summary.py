"""`summary.json` for a fit of specimens, and for the independent fits of groups.

Each specimen's value is an entry such as `h[A]` among the parameters. The key `specimens` says which those are.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from probpde.errors import ResultWarning, WarningCode, format_names
from probpde.io.outputs.error_summary import summarise_error_model
from probpde.io.outputs.manifest import Summary
from probpde.io.outputs.summary import (
    build_header,
    get_quantities,
    summarise_data_block,
    summarise_draws,
    summarise_solver,
)
from probpde.model.problem import InverseProblem
from probpde.model.specimens import Specimens
from probpde.numerics.arrays import Floats

if TYPE_CHECKING:
    from probpde.inference.specimens.result import Estimate, SpecimenResult

VERIFIED = "verified"
UNVERIFIED = "unverified"
FAILED = "failed"
_SECTIONS = ("parameters", "predictions")


class GroupFit(NamedTuple):
    """The independent fit of one group. If that failed, it has only an `error`."""

    summary: Summary
    draws: dict[str, Floats]
    error: str = ""

    @property
    def status(self) -> str:
        if self.error:
            return FAILED
        return VERIFIED if self.summary["verified"] else UNVERIFIED

    @property
    def warnings(self) -> list[Summary]:
        if self.error:
            return [{"code": WarningCode.UNRESOLVED, "message": f"The fit failed: {self.error.rstrip('.')}."}]
        return list(self.summary["warnings"])


def get_local_estimates(summary: Summary) -> dict[str, list[Summary | None]]:
    """Return, for each quantity that every specimen has its own value of, the entries in the order of the labels."""
    specimens = summary.get("specimens", {})
    estimates = get_quantities(summary)
    return {
        name: [estimates.get(f"{name}[{label}]") for label in specimens["labels"]]
        for name in specimens.get("names", ())
    }


def get_shared_estimates(summary: Summary) -> Summary:
    """Return the entries of the parameters and predictions that are not those of one specimen."""
    specimens = summary.get("specimens", {})
    local_names = {f"{name}[{label}]" for name in specimens.get("names", ()) for label in specimens["labels"]}
    return {name: estimate for name, estimate in get_quantities(summary).items() if name not in local_names}


def split_local_draws(summary: Summary, draws: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the draws of each entry of `summary`, from `draws` whose local quantities have an axis of specimens."""
    specimens = summary["specimens"]
    columns = dict(draws)
    for name in specimens["names"]:
        columns |= {
            f"{name}[{label}]": column for label, column in zip(specimens["labels"], draws[name].T, strict=True)
        }
    return {name: columns[name] for name in get_quantities(summary)}


def summarise_specimens(result: SpecimenResult) -> Summary:
    problem = result.problem
    specimens = problem.specimens
    assert specimens is not None
    data = [
        summarise_data_block(problem, block) | {"experiment": problem.spec.data[block.index].experiment}
        for block in problem.data_blocks
    ]
    summary = build_header(problem, result.warnings) | {
        **_summarise_fit(specimens, result),
        "solver": summarise_solver(result.solver, result.field) | {"solves": result.solve_count},
        "branches": [{"probability": 1.0}],
        "sampler": problem.sampler_settings.model_dump() | result.sampler,
        "data": data,
        "error_model": _summarise_error_model(result),
        "specimens": {
            "column": specimens.column,
            "labels": list(specimens.labels),
            "names": [name for name in result.draws if specimens.is_local(name)],
            "independent": False,
        },
    }
    if result.independent_noise_result:
        summary["independent_fit"] = _summarise_fit(specimens, result.independent_noise_result)
    return summary


def _summarise_fit(specimens: Specimens, result: SpecimenResult) -> Summary:
    def summarise_estimates(estimates: Mapping[str, Estimate]) -> Summary:
        entries = {}
        for name, estimate in estimates.items():
            names = specimens.expand_name(name)
            columns = estimate.draws.reshape(-1, len(names)).T
            accuracies = np.column_stack([estimate.effective_counts, estimate.solver_fractions]).tolist()
            for key, column, (ess, fraction) in zip(names, columns, accuracies, strict=True):
                accuracy = {"ess": round(ess), "solver_share": max(fraction, 0.0)}
                entries[key] = summarise_draws(np.ascontiguousarray(column)) | accuracy
        return entries

    evidence = {"log_evidence": result.log_evidence, "log_evidence_error": result.log_evidence_error}
    has_evidence = np.isfinite(list(evidence.values())).all()
    return {
        "parameters": summarise_estimates(result.parameters),
        "predictions": summarise_estimates(result.predictions),
        **{key: value if has_evidence else None for key, value in evidence.items()},
    }


def _summarise_error_model(result: SpecimenResult) -> list[Summary]:
    problem = result.problem
    summaries = summarise_error_model(problem, None)
    start = 0
    for block, summary in zip(problem.data_blocks, summaries, strict=True):
        summary["down_weighted"] = [
            {"index": index - start, "location": block.row_locations[index - start], "z_score": score}
            for index, score in result.outlier_scores.items()
            if start <= index < start + len(block.values)
        ]
        if summary["down_weighted"]:
            summary["components"]["outliers"] = {"count": len(summary["down_weighted"])}
        start += len(block.values)
    return summaries


def collect_group_warnings(column: str, fits: Mapping[str, GroupFit]) -> list[ResultWarning]:
    """Return one warning for each code, which names its groups and quotes the first."""
    messages: dict[str, dict[str, str]] = {}
    for label, fit in fits.items():
        for warning in fit.warnings:
            messages.setdefault(warning["code"], {}).setdefault(label, warning["message"])
    warnings = []
    for code, messages_by_label in messages.items():
        label, message = next(iter(messages_by_label.items()))
        prefix = f"For {column} {format_names(messages_by_label)}"
        if len(messages_by_label) > 1:
            prefix += f" ({len(messages_by_label):,} of {len(fits):,}). For {label}"
        warnings.append(ResultWarning(WarningCode(code), f"{prefix}: {message}"))
    return warnings


def summarise_groups(
    problem: InverseProblem, fits: Mapping[str, GroupFit], warnings: Sequence[ResultWarning]
) -> Summary:
    """At least one of `fits`, which are by label, must not have failed."""
    summaries = {label: fit.summary for label, fit in fits.items() if not fit.error}
    estimates = {
        section: {
            f"{name}[{label}]": estimate
            for label, summary in summaries.items()
            for name, estimate in summary[section].items()
        }
        for section in _SECTIONS
    }
    # A name that few groups have, such as that of one of their sensors, would make a nearly empty column.
    group_counts = Counter(name for summary in summaries.values() for name in get_quantities(summary))
    least_accurate = max(summaries.values(), key=lambda summary: summary["solver"]["relative_sd"])
    solve_count = sum(summary["solver"]["solves"] for summary in summaries.values())
    # None becomes NaN, so that the total is known only if every term is.
    evidences = np.array(
        [[fit.summary.get("log_evidence"), fit.summary.get("log_evidence_error")] for fit in fits.values()], dtype=float
    )
    has_evidence = np.isfinite(evidences).all()
    group_keys = ("warnings", "log_evidence", "log_evidence_error", "error_model")
    return build_header(problem, warnings) | {
        **estimates,
        "solver": least_accurate["solver"] | {"solves": solve_count},
        "log_evidence": float(evidences[:, 0].sum()) if has_evidence else None,
        "log_evidence_error": float(np.linalg.norm(evidences[:, 1])) if has_evidence else None,
        "branches": [{"probability": 1.0}],
        "sampler": problem.sampler_settings.model_dump(),
        "data": [summarise_data_block(problem, block) for block in problem.data_blocks],
        "specimens": {
            "column": problem.spec.by,
            "labels": list(fits),
            "names": [name for name, count in group_counts.items() if 2 * count > len(summaries)],
            "independent": True,
            "fits": [
                {"status": fit.status, **{key: fit.summary.get(key) for key in group_keys}, "warnings": fit.warnings}
                for fit in fits.values()
            ],
        },
    }
