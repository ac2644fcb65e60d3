"""The warning `poor-fit`, from tests on the residuals of the linearised model. They need no solve.

Each `_describe_*` function returns a sentence on its most significant finding, or None.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from probpde.errors import ResultWarning, WarningCode
from probpde.inference.diagnostics.grouping import (
    Grouping,
    compute_measurement_points,
    find_predecessors_by_axis,
    get_measurement_rows,
    list_groupings,
)
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.diagnostics.residuals import MIN_RESIDUAL_SD, SIGNIFICANCE_LEVEL, Outlier, Residuals
from probpde.model.observations.noise import group_by_quantity
from probpde.numerics.arrays import Indices

# Minimum effect sizes: a significant result is reported only above these.
_MIN_MISFIT_RATIO = 1.1
_MIN_SD_RATIO = 1.5
_MIN_AUTOCORRELATION = 0.1
# A systematic misfit causes outliers of its own, so alongside one they are reported only above this z-score.
_MIN_GROSS_OUTLIER_Z_SCORE = 10
# Each of the two terciles that are compared needs this many residual degrees of freedom.
_MIN_TERCILE_DOF = 2
_TREND_DEGREE = 4


def iterate_poor_fit_warnings(fit: LinearisedFit, other_findings: Sequence[str] = ()) -> Iterator[ResultWarning]:
    """Yield at most one warning, with the sentences `other_findings` and the results of all residual tests."""
    residuals = Residuals(fit)
    excess_misfit = _describe_excess_misfit(residuals)
    outliers = residuals.remove_outliers()
    groupings = list_groupings(residuals.problem)
    systematic_findings = [
        *other_findings,
        _describe_offset(residuals, groupings),
        _describe_trend(residuals),
        _describe_autocorrelation(residuals),
    ]
    findings = [finding for finding in systematic_findings if finding]
    # A systematic misfit also makes the residual variance uneven, so the variance is tested only without one.
    if not findings:
        variance_finding = _describe_heteroscedasticity(residuals) or _describe_group_variance(residuals, groupings)
        if variance_finding:
            findings.append(variance_finding)
    has_gross_outlier = any(abs(outlier.z_score) > _MIN_GROSS_OUTLIER_Z_SCORE for outlier in outliers)
    if has_gross_outlier or (outliers and not findings):
        findings.insert(0, _describe_outliers(residuals, outliers))
    if excess_misfit:
        if not findings:
            findings.append(
                "Either the noise is larger, or the model is misspecified: leave `noise` out to estimate it."
            )
        findings.insert(0, excess_misfit)
    if findings:
        yield ResultWarning(WarningCode.POOR_FIT, " ".join([*findings, "The credible intervals may be too narrow."]))


def _describe_excess_misfit(residuals: Residuals) -> str | None:
    total = residuals.total
    dof = max(total.dof, 1.0)
    rms_ratio = np.sqrt(total.value / dof)
    if special.chdtrc(dof, total.value) < SIGNIFICANCE_LEVEL and rms_ratio > _MIN_MISFIT_RATIO:
        return f"The best fit differs from the measurements by {rms_ratio:.3g} times the noise sd (RMS)."
    return None


def _describe_outliers(residuals: Residuals, outliers: Sequence[Outlier]) -> str:
    locations: list[str] = []
    for block in residuals.problem.data_blocks:
        locations += block.row_locations or [block.source] * len(block.values)
    z_scores = {outlier.row: outlier.z_score for outlier in outliers}
    rows = sorted(z_scores)
    # Under autocorrelation, the successor of an outlier has a large innovation too.
    previous_rows = residuals.fit.covariance.noise_whitening.previous
    if previous_rows is not None:
        rows = [row for row in rows if previous_rows[row] == row or previous_rows[row] not in z_scores]
    subject = "One measurement is an outlier" if len(rows) == 1 else "Some measurements are outliers"
    details = "; ".join(f"{locations[row]} ({z_scores[row]:+.1f} sd)" for row in rows)
    return f"{subject}: {details}."


def _describe_offset(residuals: Residuals, groupings: Sequence[Grouping]) -> str | None:
    groups = _list_groups(groupings)
    if not groups:
        return None
    sums_of_squares = [residuals.regress_on_patterns(np.ones((1, len(rows))), rows) for _, _, rows in groups]
    largest = max(sums_of_squares)
    if residuals.compute_p_value(largest) * len(groups) < SIGNIFICANCE_LEVEL:
        group_type, name, rows = groups[sums_of_squares.index(largest)]
        offset = residuals.fit.residuals[rows].mean()
        side = "above" if offset > 0 else "below"
        return f"{_format_group(group_type, name)} has a mean offset of {abs(offset):.2g} {side} the fit."
    return None


def _describe_group_variance(residuals: Residuals, groupings: Sequence[Grouping]) -> str | None:
    tests = [(residuals.compare_variance(rows), group_type, name) for group_type, name, rows in _list_groups(groupings)]
    for (p_value, sd_ratio), group_type, name in sorted(tests):
        if p_value * len(tests) < SIGNIFICANCE_LEVEL and sd_ratio > _MIN_SD_RATIO:
            return (
                f"{_format_group(group_type, name)} has {sd_ratio:.2g} times the residual sd of the other "
                "measurements: give it its own `noise`."
            )
    return None


def _describe_heteroscedasticity(residuals: Residuals) -> str | None:
    """Compare the residual variance of the largest third of the fitted values with the smallest third's (F test)."""
    problem = residuals.problem
    block_groups = group_by_quantity(problem.data_blocks)
    for block_indices in block_groups:
        rows = get_measurement_rows(problem, block_indices)
        order = np.argsort(np.abs(residuals.fit.fitted_values[rows]))
        lower_rows, _, upper_rows = np.array_split(rows[order], 3)
        lower = residuals.compute_sum_of_squares(lower_rows)
        upper = residuals.compute_sum_of_squares(upper_rows)
        is_within_specified_noise = residuals.has_specified_noise and upper.value < upper.dof
        if min(lower.dof, upper.dof) < _MIN_TERCILE_DOF or is_within_specified_noise:
            continue
        variance_ratio = upper.value / upper.dof / max(lower.value / lower.dof, MIN_RESIDUAL_SD**2)
        p_value = special.fdtrc(upper.dof, lower.dof, variance_ratio)
        if p_value * len(block_groups) < SIGNIFICANCE_LEVEL and variance_ratio > _MIN_SD_RATIO**2:
            quantity = problem.data_blocks[block_indices[0]].observation.text
            return (
                f"The residuals of {quantity} are heteroscedastic: their sd grows {variance_ratio**0.5:.2g} times from "
                'the smallest third of the fitted values to the largest. Try noise = "a + b*abs(predicted)", with a '
                "and b unknown."
            )
    return None


def _describe_trend(residuals: Residuals) -> str | None:
    """Regress the residuals on Legendre polynomials in the rank of each coordinate."""
    problem = residuals.problem
    tests = []
    for block_indices in group_by_quantity(problem.data_blocks):
        quantity = problem.data_blocks[block_indices[0]].observation.text
        rows = get_measurement_rows(problem, block_indices)
        points = compute_measurement_points(problem, block_indices)
        for coordinate, column in zip(problem.domain.coordinates, points.T, strict=True):
            distinct_values, ranks = np.unique(column, return_inverse=True)
            if len(distinct_values) > _TREND_DEGREE:
                polynomials = np.polynomial.legendre.legvander(2 * ranks / ranks.max() - 1, _TREND_DEGREE).T
                p_value = residuals.compute_p_value(residuals.regress_on_patterns(polynomials, rows))
                tests.append((p_value, quantity, coordinate))
    for p_value, quantity, coordinate in sorted(tests):
        if p_value * len(tests) < SIGNIFICANCE_LEVEL:
            return f"The residuals of {quantity} follow a trend along {coordinate}, which the model lacks."
    return None


def _describe_autocorrelation(residuals: Residuals) -> str | None:
    problem = residuals.problem
    tests = []
    for block_indices in group_by_quantity(problem.data_blocks):
        rows = get_measurement_rows(problem, block_indices)
        for axis, previous_rows in find_predecessors_by_axis(problem, block_indices).items():
            p_value, autocorrelation = _compute_lag_one_test(residuals, rows, previous_rows)
            tests.append((p_value, autocorrelation, axis, block_indices))
    for p_value, autocorrelation, axis, block_indices in sorted(tests):
        if p_value * len(tests) < SIGNIFICANCE_LEVEL and autocorrelation > _MIN_AUTOCORRELATION:
            block = problem.data_blocks[block_indices[0]]
            coordinate = problem.domain.coordinates[axis]
            finding = (
                f"The residuals of {block.observation.text} are autocorrelated along {coordinate} "
                f"(lag-1 autocorrelation {autocorrelation:.2f})"
            )
            has_selected_errors = problem.error_structure and problem.error_structure.correlated_errors
            if block.correlation or block.covariance is not None or has_selected_errors:
                return f"{finding}, beyond the correlation in the noise model."
            return f'{finding}: set correlation = {{ along = "{coordinate}" }}.'
    return None


def _compute_lag_one_test(residuals: Residuals, rows: Indices, previous_rows: Indices) -> tuple[float, float]:
    """Return the one-sided p-value and the lag-1 autocorrelation of `rows`. `previous_rows` indexes into `rows`."""
    whitened = residuals.whitened[rows]
    has_predecessor = previous_rows != np.arange(len(previous_rows))
    current = whitened[has_predecessor]
    lagged = whitened[previous_rows[has_predecessor]]
    products = current * lagged
    # Heteroscedasticity increases the variance of the sum of the products.
    sum_sd = max(np.sqrt(products @ products), residuals.variance * np.sqrt(len(products)))
    autocorrelation = products.sum() / (np.linalg.norm(current) * np.linalg.norm(lagged) + 1e-300)
    return float(special.ndtr(-products.sum() / sum_sd)), float(autocorrelation)


def _list_groups(groupings: Sequence[Grouping]) -> list[tuple[str, str, Indices]]:
    """Return the type, the name and the rows of every group."""
    return [
        (grouping.group_type, name, rows) for grouping in groupings for name, rows in grouping.rows_by_group.items()
    ]


def _format_group(group_type: str, name: str) -> str:
    """Name a group at the start of a sentence."""
    if group_type in ("sensor", "profile"):
        return f"The {group_type} at {name}"
    return f"{group_type.capitalize()} {name}"
