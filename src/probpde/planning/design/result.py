"""The result of a design: the selected sensors, and the posterior sds that they are expected to give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from probpde.errors import ResultWarning
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices
from probpde.planning.design.candidates import CandidateSet


@dataclass(frozen=True)
class Sensor:
    candidate_set: CandidateSet
    point: Floats

    @property
    def measurement_points(self) -> Floats:
        """Shape (measurements, dimension)."""
        candidate_points = self.candidate_set.candidate_points
        return candidate_points.expand_in_time(self.point[None], candidate_points.logger_times)


@dataclass(frozen=True)
class ExpectedSds:
    """Each sd is a geometric mean over the validation draws, which are held out from the selection."""

    by_sensor_count: Floats
    """Shape (sensors + 1, quantities): with no new sensor, with the first, with the first two, and so on."""
    random_layout_sds: Floats
    """Shape (layouts, quantities)."""
    solver_error_fractions: Floats
    """Shape (quantities,): the fraction of the final variance that is due to solver error."""

    @property
    def factor_over_random(self) -> float:
        """The ratio of the sds of the median random layout to those of the design."""
        return float(
            np.median(compute_geometric_mean(self.random_layout_sds)) / compute_geometric_mean(self.by_sensor_count[-1])
        )


@dataclass(frozen=True)
class DesignResult:
    problem: InverseProblem
    basis: Literal["prior", "posterior"]
    """The distribution that the draws came from."""
    candidate_sets: Sequence[CandidateSet]
    gains: Sequence[Floats]
    """For each candidate set and candidate, the factor by which one more sensor there would reduce the sds."""
    layout: Indices
    """Indices into the concatenated candidate sets, the most informative first."""
    quantities_of_interest: Sequence[str]
    expected_sds: ExpectedSds
    draw_count: int
    notes: Sequence[str]
    warnings: Sequence[ResultWarning]

    @property
    def sensors(self) -> list[Sensor]:
        all_candidates = [
            (candidates, point) for candidates in self.candidate_sets for point in candidates.candidate_points.points
        ]
        return [Sensor(*all_candidates[index]) for index in self.layout]


def compute_geometric_mean(sds: Floats) -> Floats:
    """Return the geometric mean over the last axis, which is that of the quantities."""
    return np.exp(np.log(sds).mean(axis=-1))
