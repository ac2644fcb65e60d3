"""From a selection to the sizes that are reported, and to its warning."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from probpde.errors import ResultWarning, WarningCode
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.error_model.family import FamilyErrors
from probpde.inference.error_model.regression import (
    DISPLACEMENT,
    DRIFT,
    DRIFT_LENGTH,
    FIRST_DEVIATION,
    OFFSET,
    compute_drift_sd,
)
from probpde.inference.error_model.selection import Selection
from probpde.inference.forward.parameter_space import transform_to_parameters
from probpde.model.observations.selected_errors import (
    BlockErrors,
    DeviationSizes,
    DownWeightedRow,
    DriftSize,
    ErrorModel,
    OffsetSize,
)
from probpde.numerics.arrays import Floats


def iterate_correlation_warnings(model: ErrorModel) -> Iterator[ResultWarning]:
    if not model.is_correlated:
        return
    decades = model.log_bayes_factor / np.log(10)
    bayes_factor = f"{10**decades:.0f}" if decades < 4 else f"1e{decades:.0f}"
    yield ResultWarning(
        WarningCode.CORRELATED_NOISE,
        f"The errors of the measurements are correlated, by a Bayes factor of {bayes_factor}. The estimates allow for "
        "that; those for independent noise are shown for comparison. The model may also lack something.",
    )


def describe_selection(selection: Selection) -> ErrorModel:
    block_slices = get_block_slices(selection.problem)
    blocks = [BlockErrors()] * len(block_slices)
    z_scores = np.zeros(block_slices[-1].stop)
    log_bayes_factor = 0.0
    for block_indices, rows, errors in selection.families:
        factors = errors.variances.outlier_factors
        if not errors.family.degrees_of_freedom:
            z_scores[rows] = np.where(factors > 1, np.copysign(factors, errors.compute_left_out_residuals()[0]), 0)
        log_bayes_factor += errors.posterior.log_bayes_factor if errors.posterior else 0
        description = _describe_family(selection, errors)
        for index in block_indices:
            scores = z_scores[block_slices[index]]
            outliers = [DownWeightedRow(row, float(scores[row])) for row in np.flatnonzero(scores).tolist()]
            blocks[index] = replace(description, outliers=outliers)
    return ErrorModel(blocks, log_bayes_factor)


def _describe_family(selection: Selection, errors: FamilyErrors) -> BlockErrors:
    family = errors.family
    variances = errors.variances
    white_sd = errors.unit * errors.white_sd * family.typical_sd

    def compute_sd_range(factors: Floats) -> tuple[float, float]:
        sds = white_sd * factors / np.median(factors)
        return float(sds.min()), float(sds.max())

    description = BlockErrors(
        white_sd,
        group_type=family.layouts[0].group_type,
        group_sd_range=None if variances.group_factors is None else compute_sd_range(variances.group_factors),
        growth_sd_range=compute_sd_range(variances.growth.compute_factors(family.outputs))
        if variances.growth
        else None,
    )
    if not errors.posterior:
        return description
    layout = errors.layout
    sizes = errors.sizes.tolist()
    probabilities = errors.posterior.probabilities.tolist()
    drift = offsets = displacements = None
    if sizes[DRIFT]:
        sd = white_sd * compute_drift_sd(sizes[DRIFT], sizes[DRIFT_LENGTH])
        length = sizes[DRIFT_LENGTH] * (layout.spacing or 1)
        drift = DriftSize(probabilities[DRIFT], sd, layout.axis, length, layout.spacing is None)
    if sizes[OFFSET]:
        offsets = OffsetSize(probabilities[OFFSET], white_sd * sizes[OFFSET], layout.group_type)
    if sizes[DISPLACEMENT]:
        sd = errors.white_sd * sizes[DISPLACEMENT]
        displacements = OffsetSize(probabilities[DISPLACEMENT], sd, layout.group_type)
    deviations = list(_iterate_deviations(selection, errors))
    return replace(description, drift=drift, offsets=offsets, displacements=displacements, deviations=deviations)


def _iterate_deviations(selection: Selection, errors: FamilyErrors) -> Iterator[DeviationSizes]:
    assert errors.posterior
    assert selection.fit.z is not None
    problem = selection.problem
    layout = errors.layout
    parameter_indices = selection.parameter_indices[errors.deviating_indices].tolist()
    group_types = [layout.group_type, "experiment"][: 1 + layout.has_nested_groups]
    if len(layout.experiment_starts) == len(layout.starts):
        group_types = ["experiment"]
    z = selection.fit.z[: len(problem.priors)]
    for level, group_type in enumerate(group_types):
        columns = FIRST_DEVIATION + level * len(parameter_indices) + np.arange(len(parameter_indices))
        sds, z_sds = {}, {}
        for index, size in zip(parameter_indices, errors.sizes[columns].tolist(), strict=True):
            if size:
                name = list(problem.priors)[index]
                z_sds[name] = size * errors.white_sd
                steps = np.outer([-1, 1], z_sds[name] * np.eye(1, len(z), index))
                sds[name] = float(np.ptp(transform_to_parameters(problem, z + steps)[name])) / 2
        if sds:
            probability = float(errors.posterior.draws[:, columns].any(axis=1).mean())
            yield DeviationSizes(probability, sds, z_sds, group_type)
