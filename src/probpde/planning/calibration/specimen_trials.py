"""One trial for a template: draw a population and its specimens, simulate their measurements, and fit them."""

from dataclasses import replace

import numpy as np

from probpde.errors import SolveError, WarningCode, is_verified
from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.forward.forward_model import ForwardModel
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.inference.specimens.driver import infer_specimens
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.sensitivity import compute_predictions
from probpde.inference.specimens.solver_checks import select_states
from probpde.inference.specimens.solver_map import SolverMap
from probpde.inference.specimens.variables import ValueArrays
from probpde.model.problem import InverseProblem
from probpde.parallel.progress import ignore_progress
from probpde.planning.calibration.coverage import MARGINAL, RankStatistic, Trial
from probpde.planning.calibration.synthetic_data import ReferenceSolution
from probpde.planning.calibration.trials import MAX_POSTERIOR_DRAWS, TRIAL_ERRORS, describe_solver


@np.errstate(all="ignore")
def run_specimen_trial(problem: InverseProblem, trial_index: int) -> Trial:
    """A quantity that each specimen has its own value of is ranked for one specimen, and trials take them in turn."""
    generator = create_generator(problem, RandomStream.CALIBRATION_TRIAL, trial_index)
    model = SpecimenModel(problem)
    specimens = model.specimens
    shared_z = generator.standard_normal((1, len(model.shared_priors)))
    values = model.compute_values(shared_z, generator.standard_normal((len(model.local_priors), 1, len(specimens))))

    def select_specimen(name: str, column_count: int) -> int:
        return specimens.prediction_specimens.get(name, trial_index) % column_count

    def select_values(arrays: ValueArrays) -> dict[str, float]:
        return {name: float(array[0, select_specimen(name, array.shape[1])]) for name, array in arrays.items()}

    true_values = select_values({name: values[name] for name in problem.priors if name not in specimens.covariates})
    try:
        reference = _create_reference_forward(model, values, generator)
        outputs = SolverMap(model.layout, reference)(values)
        true_values |= select_values(compute_predictions(model, values, outputs))
        if not (np.isfinite(outputs).all() and np.isfinite(list(true_values.values())).all()):
            raise SolveError(reference.statistics.last_failure or "an output has no finite value")
    except TRIAL_ERRORS as error:
        return Trial("no-data", true_values, f"No verified solve could generate the data: {error}.")

    measurements = model.layout.flatten_rows(model.likelihood.simulate_measurements(values, outputs, generator))[0]
    blocks = zip(problem.data_blocks, get_block_slices(problem), strict=True)
    settings = {
        "draws": min(problem.sampler_settings.draws, MAX_POSTERIOR_DRAWS),
        "seed": int(generator.integers(2**62)),
    }
    synthetic_problem = replace(
        problem,
        data_blocks=tuple(block.with_measurements(measurements[rows]) for block, rows in blocks),
        sampler_settings=problem.sampler_settings.model_copy(update=settings),
    )
    try:
        fit = infer_specimens(synthetic_problem, ignore_progress)
    except TRIAL_ERRORS as error:
        return Trial("unresolved", true_values, f"The fit failed: {error}.")
    if not is_verified(fit.warnings):
        messages = [warning.message for warning in fit.warnings if warning.code == WarningCode.UNRESOLVED]
        return Trial("unresolved", true_values, " ".join(messages))
    statistics = {}
    for name, true_value in true_values.items():
        columns = np.atleast_2d(fit.draws[name].T)
        statistics[name] = RankStatistic.from_draws(
            true_value, columns[select_specimen(name, len(columns))], None, generator
        )
    solvers = {"data": describe_solver(reference.solvers), "fit": describe_solver([fit.solver])}
    return Trial("judged", true_values, "", {MARGINAL: statistics}, solvers)


def _create_reference_forward(
    model: SpecimenModel, values: ValueArrays, generator: np.random.Generator
) -> ForwardModel:
    """Return the finest of the solvers whose error is negligible, over all the measurements, at a few specimens."""
    problem = model.layout.restrict_to_values()
    row_weight = model.layout.is_measured.sum() / len(model.layout.representatives)
    states, _ = select_states(model, values)
    forwards = [ReferenceSolution(problem, state, generator, row_weight).forward for state in states]
    return max(forwards, key=lambda forward: forward.point_count)
