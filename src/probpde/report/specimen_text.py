"""The table of the specimens' own estimates. It stays short however many there are."""

import numpy as np

from probpde.io.outputs.manifest import ESTIMATE_TABLE, Summary
from probpde.io.outputs.specimen_summary import get_local_estimates
from probpde.numerics.formatting import format_to_precision, format_with_sd

_MAX_LISTED_SPECIMENS = 24
_MAX_LISTED_NAMES = 6


def describe_specimens(summary: Summary) -> tuple[str, list[list[str]], str] | None:
    """Return the heading, the rows and the note of the table, or None if no quantity differs between specimens."""
    estimates = get_local_estimates(summary)
    if not estimates:
        return None
    specimens = summary["specimens"]
    labels = specimens["labels"]
    heading = f"Estimates for each {specimens['column']}{', fitted independently' if specimens['independent'] else ''}"
    if len(labels) <= _MAX_LISTED_SPECIMENS and len(estimates) <= _MAX_LISTED_NAMES:
        rows = [[specimens["column"], *estimates]]
        for label, *entries in zip(labels, *estimates.values(), strict=True):
            rows.append([label, *(format_with_sd(entry["mean"], entry["sd"]) if entry else "" for entry in entries)])
        if fits := specimens.get("fits"):
            rows = [[*row, status] for row, status in zip(rows, ["", *(fit["status"] for fit in fits)], strict=True)]
        return heading, rows, f"Posterior means and sds. {ESTIMATE_TABLE} has the credible intervals."
    rows = [["", "count", "lowest", "25%", "median", "75%", "highest", "median sd"]]
    for name, column in estimates.items():
        means, sds = np.array([[entry["mean"], entry["sd"]] for entry in column if entry]).T
        median_sd = float(np.median(sds))
        cells = [
            format_to_precision(value, median_sd, 2) for value in np.quantile(means, np.linspace(0, 1, 5)).tolist()
        ]
        rows.append([name, f"{len(means):,}", *cells, f"{median_sd:.2g}"])
    return f"{heading} (all are in {ESTIMATE_TABLE})", rows, "The quantiles are those of the posterior means."
