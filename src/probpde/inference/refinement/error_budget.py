"""The solver's error at a state, its fraction of each posterior variance, and the budget that refinement must meet."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from probpde.errors import CheckFailure, FailureCode, has_code
from probpde.inference.density.likelihood import AbstractLikelihood, create_likelihood
from probpde.inference.density.noise_covariance import NoiseCovariance, get_block_slices, is_noise_estimated
from probpde.inference.density.posterior_density import PosteriorDensity, invert_precision
from probpde.inference.forward.differences import Linearisation
from probpde.inference.forward.forward_model import ForwardModel, get_solved_predictions, uses_adaptive_integrator
from probpde.inference.forward.parameter_space import transform_state, transform_to_parameters
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement.divergence import check_outputs, validate_magnitudes
from probpde.model.observations.observations import Observation
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Values
from probpde.solvers.convergence_rate import estimate_remainder
from probpde.solvers.protocols import AbstractSolver
from probpde.solvers.verification import CheckedField, Level, verify_fixed_solver, verify_level

# Of a posterior variance. A fraction s is a bias of at most about √s standard deviations.
MAX_ERROR_FRACTION = 0.03
# The position of a front converges erratically, so its error may be a few times the estimate.
_MAX_ERROR_FRACTION_WITH_BRANCHES = 0.01
# Beyond these sizes the next level adds seconds, to narrow the intervals by at most 4%.
_MAX_CHEAP_POINTS = 4000
_MAX_CHEAP_STEPPING_POINTS = 500
_MAX_EXPENSIVE_ERROR_FRACTION = 0.08
# The solver's sd over that of noise that is being estimated. A larger error could be confused with the noise.
MAX_NOISE_RATIO = 0.2
# In posterior sds. Where the model misfits by many noise sds, even a small Σ absorbs some of that and moves the mode.
_MAX_MODE_SHIFT = 0.3
MAX_QUADRATURE_LEVEL = 4
# With a larger relative sd the solution is too wrong for its error estimate to show where it matters.
_MAX_WAIVED_SD = 0.6
# Of the solver's tolerance: the relative sd below which predictions no longer drive refinement.
_PREDICTION_TOLERANCE_FACTOR = 0.01
# Relative to a prediction's value: the sd up to which it counts as exact, and does not drive refinement.
_MAX_EXACT_RELATIVE_SD = 1e-9
# A prediction whose sd is within this multiple of its rounding error would gain nothing from refinement.
_MAX_ROUNDING_RATIO = 5
# In solver sds: a smaller prediction may be exactly zero, as by symmetry, and is refined only up to this many points.
_MAX_ZERO_SCORE = 2
_MAX_POINTS_FOR_ZERO = 300
# As a chi-squared over all measurements. Any further fall of their error is of no use.
_NEGLIGIBLE_ERROR_MISFIT = 1e-3
# Of the largest misfit that an experiment's solver error causes. Experiments with less are not refined.
_MIN_REFINED_MISFIT_FRACTION = 0.1


@dataclass(frozen=True)
class SolverCheck:
    """The solver's error at one state, and the result of its verification."""

    state: Floats
    fields: Mapping[int, CheckedField]
    """For each observed experiment. A check that is kept only for its error may drop them."""
    error: ErrorCovariance
    is_mostly_quadrature: bool
    """Whether the quadrature error exceeds the discretisation error in any output."""
    failure: CheckFailure | None
    relative_sd: float
    failed_experiments: list[int]
    """The experiments whose solution failed verification."""
    prediction_rounding_sds: Floats
    """For each prediction that needs the solution, the part of its error that is the same on every level."""

    @property
    def needs_finer_quadrature(self) -> bool:
        return self.is_mostly_quadrature and (self.failure is None or self.failure.code == FailureCode.DIVERGING_OUTPUT)


def is_waivable(check: SolverCheck, max_relative_sd: float = _MAX_WAIVED_SD) -> bool:
    """Levels may differ erratically in a region that the outputs hardly depend on. Σ includes the difference."""
    return has_code(check.failure, FailureCode.NOT_CONVERGING) and check.relative_sd < max_relative_sd


def check_solvers(
    forward: ForwardModel, state: Floats, coarser_solvers: Sequence[AbstractSolver], convergence_floor: float = 0.0
) -> SolverCheck:
    """Verify the solvers at `state`, and estimate the error of the outputs.

    Args:
        forward: Its solvers are verified.
        state: Shape (state size,).
        coarser_solvers: For each system, the level to compare with. Unused if the user has fixed the points.
        convergence_floor: The relative difference between levels below which convergence is not tested.
    """
    values = transform_state(forward.problem, state)
    fields = _verify_experiments(forward, values, coarser_solvers, convergence_floor)
    if get_solved_predictions(forward.problem):
        validate_magnitudes(forward, forward.evaluate_observations(fields, values)[0])
    error = _estimate_discretisation_error(forward, fields, values)
    quadratures = forward.evaluate_quadratures(fields, values)
    quadrature_factor = _estimate_quadrature_error(*quadratures) if quadratures else np.zeros((forward.output_count, 0))
    total_error = ErrorCovariance(np.hstack([error.factor, quadrature_factor]), error.remainder)
    candidates = [*(field.failure for field in fields.values()), check_outputs(forward, fields, values, total_error)]
    failures = [failure for failure in candidates if failure]
    # NOT_CONVERGING sorts last, since it may be waived and would then hide the other failures.
    failures.sort(key=lambda failure: failure.code == FailureCode.NOT_CONVERGING)
    quadrature_variance = (quadrature_factor**2).sum(axis=1)
    return SolverCheck(
        state,
        fields,
        total_error,
        is_mostly_quadrature=bool(np.any(quadrature_variance > error.variance)),
        failure=next(iter(failures), None),
        relative_sd=max(field.relative_sd for field in fields.values()),
        failed_experiments=[index for index, field in fields.items() if field.failure],
        prediction_rounding_sds=_estimate_prediction_rounding(forward, fields, values),
    )


def _estimate_prediction_rounding(forward: ForwardModel, fields: Mapping[int, CheckedField], values: Values) -> Floats:
    sds = []
    for prediction in get_solved_predictions(forward.problem).values():
        field = fields[prediction.experiment]
        functionals = prediction.evaluate(values, field.evaluate_mean, forward.quadrature_level)[1]
        sds.append(field.estimate_rounding_error(functionals)[0])
    return np.array(sds)


def _verify_experiments(
    forward: ForwardModel, values: Values, coarser_solvers: Sequence[AbstractSolver], convergence_floor: float
) -> dict[int, CheckedField]:
    problem = forward.problem
    forward.statistics.solve_count += 4
    for system, solver in zip(problem.systems, forward.solvers, strict=True):
        # The finer nodes are placed for the first values that they are requested with, so use the experiments' mixture.
        if system.mixed_indicators:
            solver.create_finer_solver({**values, **system.mixed_indicators})
    fields = {}
    for experiment_index, (system_index, inputs) in forward.build_solver_inputs(values).items():
        system = problem.systems[system_index]
        solver = forward.solvers[system_index]
        if problem.has_fixed_points:
            fields[experiment_index] = verify_fixed_solver(system, solver, inputs)
        else:
            level = Level(solver, inputs)
            coarser_level = Level(coarser_solvers[system_index], inputs)
            fields[experiment_index] = verify_level(system, level, coarser_level, convergence_floor=convergence_floor)
    return fields


def _estimate_discretisation_error(
    forward: ForwardModel, fields: Mapping[int, CheckedField], values: Values
) -> ErrorCovariance:
    """Experiments are discretised in the same way, so their errors do not average out. One column is common to all."""
    error = forward.compute_error_covariance(fields, values)
    if len(fields) == 1:
        return error
    observation_functionals = forward.evaluate_observations(fields, values)[1]
    common_error = np.zeros(forward.output_count)
    for index, field in fields.items():
        functionals = forward.stack_functionals(observation_functionals, index)
        rows = forward.experiment_indices == index
        common_error[rows] = sum(weight * term(functionals) for weight, term in field.errors[0])
    return ErrorCovariance(np.column_stack([error.factor, common_error]), error.remainder)


def _estimate_quadrature_error(current: Floats, finer: Floats, finest: Floats) -> Floats:
    """Return a column for each of two finer rules, since at a kink either may agree with the current one by chance.

    The second is extrapolated, since at a singularity the rules converge too slowly for it to be near the limit.
    """
    extrapolated = finest + estimate_remainder(current, finer, finest)
    return np.column_stack([finer, extrapolated]) - current[:, None]


def select_systems_to_refine(forward: ForwardModel, check: SolverCheck, noise: Floats) -> set[int]:
    """Return the systems whose check failed, or else those with a prediction or a large error relative to `noise`."""
    experiments = forward.problem.experiments
    if check.failure and check.failed_experiments:
        return {experiments[index].system_index for index in check.failed_experiments}
    measured_experiments, predicted_experiments = np.split(forward.experiment_indices, [len(noise)])
    misfits = np.bincount(measured_experiments, check.error.variance[: len(noise)] / noise**2)
    inaccurate_experiments = np.flatnonzero(misfits >= _MIN_REFINED_MISFIT_FRACTION * misfits.max())
    return {experiments[index].system_index for index in [*inaccurate_experiments, *predicted_experiments]}


def create_marginal_target(forward: ForwardModel, checks: Sequence[SolverCheck], noise: Floats) -> PosteriorDensity:
    """Return the density with the solver's error, averaged over `checks`, integrated out. `noise` is the noise sd."""
    error = ErrorCovariance.from_average([check.error for check in checks])
    return PosteriorDensity(forward, create_likelihood(forward.problem, error, noise))


def create_plug_in_target(forward: ForwardModel) -> PosteriorDensity:
    """Return the density that treats the solver as exact."""
    return PosteriorDensity(
        forward, create_likelihood(forward.problem, ErrorCovariance.create_zero(forward.output_count))
    )


def compute_solver_fractions(target: PosteriorDensity, linearisation: Linearisation) -> dict[str, float]:
    """Return for each parameter and prediction the fraction of its variance that an exact solver would remove.

    Both variances come from the linearised model, so their ratio has no Monte Carlo error.
    """

    def compute_variances(density: PosteriorDensity) -> dict[str, float]:
        covariance = invert_precision(density.compute_precision(linearisation))
        return compute_quantity_variances(
            density.likelihood, linearisation, lambda gradients: np.sum(gradients * (covariance @ gradients), axis=0)
        )

    return compute_error_fractions(compute_variances(create_plug_in_target(target.forward)), compute_variances(target))


def compute_error_fractions(exact: Mapping[str, float], total: Mapping[str, float]) -> dict[str, float]:
    """Return the fraction of each `total` variance that is not in the `exact` one."""
    return {name: float(np.clip(1 - exact[name] / total[name], 0, 1)) if total[name] > 0 else 0.0 for name in total}


def compute_quantity_variances(
    likelihood: AbstractLikelihood, linearisation: Linearisation, propagate: Callable[[Floats], Floats]
) -> dict[str, float]:
    """Return the linearised posterior variance of each parameter's `z` and of each prediction.

    That of a prediction which needs no solution has an arbitrary scale, so only its ratios have meaning.

    Args:
        likelihood: Its solver error is added to the predictions that need the solution.
        linearisation: It gives the gradients of those predictions.
        propagate: Maps gradients in the state, with shape (state size, quantities), to the quantities' variances.
    """
    gradients = compute_quantity_gradients(likelihood, linearisation)
    if not gradients:
        return {}
    gradient_matrix = np.column_stack(list(gradients.values()))
    variances = dict(zip(gradients, propagate(gradient_matrix).tolist(), strict=True))
    solved_names = get_solved_predictions(likelihood.problem)
    for name, variance in zip(solved_names, likelihood.error.variance[likelihood.measurement_count :], strict=True):
        variances[name] += float(variance)
    return variances


def compute_quantity_gradients(likelihood: AbstractLikelihood, linearisation: Linearisation) -> dict[str, Floats]:
    """Return the gradient in the state of each parameter's `z` and of each prediction, scaled as for its variance."""
    problem = likelihood.problem
    parameter_count = len(problem.priors)
    state_size = len(linearisation.state)
    solved_names = list(get_solved_predictions(problem))
    gradients = dict(zip(problem.priors, np.eye(parameter_count, state_size), strict=True))
    gradients |= dict(zip(solved_names, linearisation.jacobian.T[likelihood.measurement_count :], strict=True))
    for name, prediction in problem.predictions.items():
        if name not in solved_names:
            gradients[name] = np.zeros(state_size)
            gradients[name][:parameter_count] = _compute_scaled_gradient(problem, prediction, linearisation)
    return gradients


def _compute_scaled_gradient(problem: InverseProblem, prediction: Observation, linearisation: Linearisation) -> Floats:
    """The gradient is divided by the prediction's size, since the square of a large one would overflow."""
    if not problem.priors:
        return np.zeros(0)
    states, _ = linearisation.compute_perturbed_states()
    samples = np.nan_to_num(evaluate_direct_prediction(prediction, transform_to_parameters(problem, states)))
    scale = np.abs(samples).max() or 1.0
    forward_samples, backward_samples = np.split(samples / scale, 2)
    return (forward_samples - backward_samples) / (2 * linearisation.steps)


def evaluate_direct_prediction(prediction: Observation, values: dict[str, Floats]) -> Floats:
    """Evaluate a prediction that needs no solution, for `values` with an array of shape (batch,) for each parameter."""
    batch_size = len(next(iter(values.values())))
    points = prediction.point_formula.evaluate_columns(values, (batch_size,))
    return prediction.quantity.form.evaluate_with_jacobian(points, values)[1]


def compute_mode_budget_ratio(target: PosteriorDensity, linearisation: Linearisation, check: SolverCheck) -> float:
    """Return the solver's variance over its budget at one mode. Refinement can stop when it is at most 1."""
    excluded = _list_converged_predictions(target, linearisation, check)
    max_fraction = _choose_max_error_fraction(target.forward)
    noise_budget_ratio = _compute_noise_ratio(target, linearisation) / MAX_NOISE_RATIO
    fractions = compute_solver_fractions(target, linearisation)
    variance_ratio = compute_budget_ratio(fractions, excluded, max_fraction, noise_budget_ratio)
    return max(variance_ratio, (_compute_mode_shift(target, linearisation) / _MAX_MODE_SHIFT) ** 2)


def _choose_max_error_fraction(forward: ForwardModel) -> float:
    if forward.problem.has_branches:
        return _MAX_ERROR_FRACTION_WITH_BRANCHES
    max_cheap_points = _MAX_CHEAP_STEPPING_POINTS if uses_adaptive_integrator(forward.problem) else _MAX_CHEAP_POINTS
    return _MAX_EXPENSIVE_ERROR_FRACTION if forward.point_count > max_cheap_points else MAX_ERROR_FRACTION


def _list_converged_predictions(
    target: PosteriorDensity, linearisation: Linearisation, check: SolverCheck
) -> list[str]:
    """Return the predictions that no longer drive refinement, even if their variance is all solver error.

    Converged fields are not enough, since a prediction may be far smaller than they are. It must also be accurate
    relative to its own value, or limited by rounding. One that cannot be told from zero may be zero, so it is pursued
    only on small levels.
    """
    problem = target.forward.problem
    rows = slice(target.likelihood.measurement_count, None)
    sds = np.sqrt(target.likelihood.error.variance[rows])
    magnitudes = np.abs(linearisation.outputs[rows])
    is_converged = sds <= _MAX_EXACT_RELATIVE_SD * magnitudes
    if is_far_below_tolerance(problem, check.relative_sd):
        is_converged |= sds <= problem.solver_settings.tolerance * magnitudes
        is_converged |= sds <= _MAX_ROUNDING_RATIO * check.prediction_rounding_sds
        if target.forward.point_count > _MAX_POINTS_FOR_ZERO:
            is_converged |= magnitudes < _MAX_ZERO_SCORE * sds
    return list(itertools.compress(get_solved_predictions(problem), is_converged))


def _compute_mode_shift(target: PosteriorDensity, linearisation: Linearisation) -> float:
    """Return how far Σ moves the worst parameter's mode, in its sds."""
    gradient_change = target.compute_gradient(linearisation) - create_plug_in_target(target.forward).compute_gradient(
        linearisation
    )
    covariance = invert_precision(target.compute_precision(linearisation))
    return float(np.abs(covariance @ gradient_change / np.sqrt(np.diagonal(covariance))).max(initial=0))


def compute_budget_ratio(
    fractions: Mapping[str, float], excluded: Collection[str], max_fraction: float, noise_budget_ratio: float
) -> float:
    """Return the solver's variance over its budget, for the worst quantity that is not `excluded` or for the noise."""
    odds = [fraction / max(1 - fraction, 1e-9) for name, fraction in fractions.items() if name not in excluded]
    return max(max(odds) / max_fraction, noise_budget_ratio**2)


def has_stagnated(problem: InverseProblem, previous: SolverCheck, current: SolverCheck, noise: Floats) -> bool:
    """Return whether the fields have converged, and the last refinement did not halve any error of the outputs.

    Rounding then limits the accuracy. The measurements, whose sd is `noise`, count as one error.
    """
    if current.failure or current.is_mostly_quadrature or not is_far_below_tolerance(problem, current.relative_sd):
        return False
    before, after = (
        np.r_[np.sum(variance[: len(noise)] / noise**2) + _NEGLIGIBLE_ERROR_MISFIT, variance[len(noise) :]]
        for variance in (previous.error.variance, current.error.variance)
    )
    return bool(np.all(after >= before / 4))


def is_far_below_tolerance(problem: InverseProblem, relative_sd: float) -> bool:
    """The variance of a prediction that depends on no unknown is always all solver error, so refinement stops here."""
    return relative_sd < _PREDICTION_TOLERANCE_FACTOR * problem.solver_settings.tolerance


def compute_block_sds(problem: InverseProblem) -> Floats:
    """Return for each measurement the sd of its block's values, or their magnitude if they are all equal."""
    return np.concatenate(
        [np.full(len(block.values), _get_block_sd(block.values) or 1) for block in problem.data_blocks]
    )


def compute_relative_noise(problem: InverseProblem, noise: Floats) -> float:
    """Return the median `noise` over the measurements' sd, for the block where that is smallest."""
    blocks = zip(problem.data_blocks, get_block_slices(problem), strict=True)
    return float(min(np.median(noise[rows]) / (_get_block_sd(block.values) or np.inf) for block, rows in blocks))


def _get_block_sd(values: Floats) -> float:
    return float(values.std() or abs(values[0]))


def _compute_noise_ratio(target: PosteriorDensity, linearisation: Linearisation) -> float:
    """Return the RMS of the solver's sd over the noise sd, for the measurements whose noise is being estimated.

    Under AR(1) noise both are conditional on the previous measurement.
    """
    problem = target.forward.problem
    has_unknown_noise = is_noise_estimated(problem)
    if not has_unknown_noise.any():
        return 0.0
    error = target.likelihood.error
    count = target.likelihood.measurement_count
    values = transform_to_parameters(problem, linearisation.state[None])
    whitening = NoiseCovariance(problem, np.zeros(count)).build_whitening(values, linearisation.outputs[None])
    whitened_factor = whitening.whiten(error.factor[:count].T)
    variance_ratios = (whitened_factor**2).sum(axis=0) + error.remainder[:count] / whitening.sd[0] ** 2
    return float(np.sqrt(variance_ratios[has_unknown_noise].mean()))
