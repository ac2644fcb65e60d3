"""Independent random streams from the problem's one seed. The samplers use the seed itself."""

from enum import IntEnum, unique

import numpy as np

from probpde.model.problem import InverseProblem


@unique
class RandomStream(IntEnum):
    """Changing a value changes the draws that a seed gives."""

    SOLVER_ERROR = 1
    BRANCH_RESAMPLING = 2
    CALIBRATION_TRIAL = 3
    DESIGN_SCENARIO = 4
    DESIGN = 5
    FUNCTION_FIT = 6
    POSTERIOR_PREDICTIVE = 7
    IMPUTATION = 12
    TABLE_NOISE = 13
    PRIOR = 14
    ERROR_MODEL = 17


def create_generator(problem: InverseProblem, stream: RandomStream, *indices: int) -> np.random.Generator:
    return np.random.default_rng([problem.sampler_settings.seed, int(stream), *indices])
