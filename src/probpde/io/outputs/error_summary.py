"""The key `error_model` of `summary.json`."""

import numpy as np

from probpde.io.outputs.manifest import Summary
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.selected_errors import BlockErrors, ErrorModel
from probpde.model.problem import InverseProblem


def summarise_error_model(problem: InverseProblem, model: ErrorModel | None) -> list[Summary]:
    """Return, for each data block, the components that add to independent Gaussian noise, and the outliers."""
    summaries = []
    for index, block in enumerate(problem.data_blocks):
        summary: Summary = {"components": _summarise_stated_components(problem, block), "down_weighted": []}
        if model:
            errors = model.blocks[index]
            summary["components"] |= _summarise_selected_components(problem, errors)
            summary["down_weighted"] = [
                {"index": row, "location": block.row_locations[row] if block.row_locations else None, "z_score": score}
                for row, score in errors.outliers
            ]
        summaries.append(summary)
    return summaries


def _summarise_stated_components(problem: InverseProblem, block: DataBlock) -> Summary:
    components: Summary = {}
    if block.correlation:
        coordinate = problem.domain.coordinates[block.correlation.axis]
        components["autocorrelation"] = {"along": coordinate, "parameter": block.correlation.parameter}
    if degrees_of_freedom := problem.spec.data[block.index].degrees_of_freedom:
        components["student_t"] = {"degrees_of_freedom": degrees_of_freedom}
    if block.censoring is not None:
        components["censoring"] = {"count": int(np.count_nonzero(block.censoring))}
    if problem.table_error:
        components["noisy_tables"] = {"names": list(dict.fromkeys(table.name for table in problem.noisy_tables))}
    return components


def _summarise_selected_components(problem: InverseProblem, errors: BlockErrors) -> Summary:
    components: Summary = {}
    if errors.outliers:
        components["outliers"] = {"count": len(errors.outliers)}
    if errors.group_sd_range:
        components["uneven_noise"] = {"between": f"{errors.group_type}s", "sd": list(errors.group_sd_range)}
    if errors.growth_sd_range:
        components["growing_noise"] = {"sd": list(errors.growth_sd_range)}
    if drift := errors.drift:
        components["drift"] = {
            "probability": drift.probability,
            "sd": drift.sd,
            "along": None if drift.axis is None else problem.domain.coordinates[drift.axis],
            "length_in_rows" if drift.is_length_in_rows else "length": drift.length,
        }
    for key, size in (("offsets", errors.offsets), ("positions", errors.displacements)):
        if size:
            components[key] = {"probability": size.probability, "between": f"{size.group_type}s", "sd": size.sd}
    for deviations in errors.deviations:
        key = "experiment_parameters" if deviations.group_type == "experiment" else "sensor_parameters"
        components[key] = {
            "probability": deviations.probability,
            "between": f"{deviations.group_type}s",
            "sd": dict(deviations.sds),
        }
    return components
