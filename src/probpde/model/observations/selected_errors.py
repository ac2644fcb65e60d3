"""The selected errors of each data block, in the units of the measurements and of the parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class DriftSize:
    probability: float
    sd: float
    axis: int | None
    """The coordinate along which it drifts, or None for the order of the rows."""
    length: float
    """The distance over which its correlation falls by a factor of e."""
    is_length_in_rows: bool


@dataclass(frozen=True)
class OffsetSize:
    probability: float
    sd: float
    group_type: str


@dataclass(frozen=True)
class DeviationSizes:
    """Parameters that differ between groups."""

    probability: float
    sds: Mapping[str, float]
    z_sds: Mapping[str, float]
    """The same in prior sds."""
    group_type: str


class DownWeightedRow(NamedTuple):
    row: int
    """Among the measurements of its block."""
    z_score: float


@dataclass(frozen=True)
class BlockErrors:
    """Each size is shared by the blocks that observe the same quantity under the same keys."""

    white_sd: float = np.nan
    """The median sd of the white noise."""
    drift: DriftSize | None = None
    offsets: OffsetSize | None = None
    displacements: OffsetSize | None = None
    """Its sd is in the unit of the coordinates."""
    deviations: Sequence[DeviationSizes] = ()
    group_type: str = "sensor"
    """What `group_sd_range` compares."""
    group_sd_range: tuple[float, float] | None = None
    """The white noise of the least and the most noisy group, if they differ."""
    growth_sd_range: tuple[float, float] | None = None
    """The white noise at the smallest and the largest signal, if it grows."""
    outliers: Sequence[DownWeightedRow] = ()

    @property
    def is_correlated(self) -> bool:
        return bool(self.drift or self.offsets or self.displacements or self.deviations)


@dataclass(frozen=True)
class ErrorModel:
    blocks: Sequence[BlockErrors]
    log_bayes_factor: float
    """Of the correlated errors against none, in the linearised model."""

    @property
    def is_correlated(self) -> bool:
        return any(block.is_correlated for block in self.blocks)

    @property
    def deviating_group_types(self) -> set[str]:
        return {deviations.group_type for block in self.blocks for deviations in block.deviations}
