"""The measurements as a rectangle with a row for each specimen, and the distinct outputs that a solve must give."""

from dataclasses import dataclass, replace

import numpy as np

from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.forward.forward_model import ForwardModel, get_solved_predictions
from probpde.model.building.regrouping import split_rows
from probpde.model.observations.row_ids import compute_row_ids
from probpde.model.priors.distributions import Normal
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Mask


@dataclass(frozen=True)
class RowLayout:
    """Specimens are often measured at the same points, so one solve has fewer distinct outputs than measurements."""

    problem: InverseProblem
    measurement_indices: Indices
    """Shape (specimens, width). A specimen with fewer measurements is padded with copies of its first."""
    is_measured: Mask
    """Shape (specimens, width). False for the padding."""
    output_indices: Indices
    """Shape (specimens, width + solved predictions): the distinct output of each measurement and prediction."""
    representatives: Indices
    """For each distinct output that is not a prediction, the index of one of its measurements, in increasing order."""

    @classmethod
    def from_problem(cls, problem: InverseProblem) -> RowLayout:
        assert problem.specimens is not None
        groups = split_rows(np.concatenate(problem.specimens.row_specimens), len(problem.specimens))
        counts = np.array([len(rows) for rows in groups])
        is_measured = np.arange(counts.max()) < counts[:, None]
        measurement_indices = np.repeat([[rows[0]] for rows in groups], counts.max(), axis=1)
        measurement_indices[is_measured] = np.concatenate(groups)
        first_indices = []
        for block, rows in zip(problem.data_blocks, get_block_slices(problem), strict=True):
            observation = block.observation
            columns = [column for symbol, column in observation.columns.items() if symbol in observation.names]
            columns += [item for indicators in observation.sensor_indicators.values() for item in indicators.values()]
            row_ids = compute_row_ids(columns, observation.row_count)
            _, first_rows, inverse = np.unique(row_ids, return_index=True, return_inverse=True)
            first_indices.append(rows.start + first_rows[inverse])
        representatives, distinct_indices = np.unique(np.concatenate(first_indices), return_inverse=True)
        prediction_indices = len(representatives) + np.arange(len(get_solved_predictions(problem)))
        output_indices = np.hstack(
            [distinct_indices[measurement_indices], np.tile(prediction_indices, (len(groups), 1))]
        )
        return cls(problem, measurement_indices, is_measured, output_indices, representatives)

    @property
    def width(self) -> int:
        return int(self.is_measured.shape[1])

    def select_specimens(self, indices: Indices) -> RowLayout:
        return replace(
            self,
            measurement_indices=self.measurement_indices[indices],
            is_measured=self.is_measured[indices],
            output_indices=self.output_indices[indices],
        )

    def flatten_rows(self, padded: Floats) -> Floats:
        """Convert shape (..., all specimens, width) to (..., measurements), in the order of the data blocks."""
        order = np.argsort(self.measurement_indices[self.is_measured])
        return padded[..., self.is_measured][..., order]

    def index_outputs(self) -> tuple[Indices, Indices]:
        """Return the distinct outputs of these specimens, and `output_indices` as positions among those."""
        outputs, positions = np.unique(self.output_indices, return_inverse=True)
        return outputs, positions.reshape(self.output_indices.shape)

    def restrict_forward(self, forward: ForwardModel) -> ForwardModel:
        """Return `forward` with only the distinct outputs of these specimens, and with the values as its state."""
        return forward.with_problem(self.restrict_to_values())

    def restrict_to_values(self) -> InverseProblem:
        """Return `restrict_problem` with standard normal priors, under which a state holds the values themselves."""
        return replace(self.restrict_problem(), priors=dict.fromkeys(self.problem.priors, Normal(0.0, 1.0)))

    def restrict_problem(self) -> InverseProblem:
        """Return an ordinary problem whose measurements are the distinct outputs of these specimens."""
        problem = self.problem
        indices = self.representatives[np.unique(self.output_indices[:, : self.width])]
        data_blocks = []
        for block, rows in zip(problem.data_blocks, get_block_slices(problem), strict=True):
            block_indices = indices[(indices >= rows.start) & (indices < rows.stop)] - rows.start
            if len(block_indices):
                data_blocks.append(block.select_rows(block_indices))
        return replace(problem, data_blocks=tuple(data_blocks), specimens=None)
