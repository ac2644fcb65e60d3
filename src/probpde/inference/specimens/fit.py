"""The stages of a fit of specimens, up to a verified sample."""

from dataclasses import replace

import numpy as np

from probpde.errors import CheckFailure, FailureCode, format_names
from probpde.inference.forward.solver_error import ErrorCovariance
from probpde.inference.refinement.coarse_solvers import create_coarse_forward
from probpde.inference.specimens.approximation import Approximation
from probpde.inference.specimens.chains import SpecimenChains, run_specimen_chains
from probpde.inference.specimens.likelihood import Contamination
from probpde.inference.specimens.model import SpecimenModel
from probpde.inference.specimens.optimisation import (
    MAX_MODE_LOG_RATIO,
    MIN_MODE_SEPARATION,
    compute_local_log_masses,
    find_distinct_sites,
    optimise_sites,
    start_from_candidates,
)
from probpde.inference.specimens.pilot import draw_region, fit_pilot, refit_with_solver, select_pilot_specimens
from probpde.inference.specimens.residuals import add_detected_correlation, estimate_contamination
from probpde.inference.specimens.sensitivity import Sensitivities
from probpde.inference.specimens.sites import SMOOTH_STEP, Sites, expand_likelihoods
from probpde.inference.specimens.solver_checks import SolverChecks
from probpde.inference.specimens.surrogate import MAX_SPECIMEN_ERROR, Surrogate, TrainingTarget
from probpde.inference.specimens.validation import validate_surrogate
from probpde.inference.specimens.variables import ValueArrays, get_batch_size
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Mask
from probpde.parallel.progress import ProgressCallback

_TRAINING_DRAW_COUNT = 128
_TRAINING_SD_FACTOR = 1.3
_CANDIDATE_COUNT = 24
# The following are chi-squareds of a surrogate's error for one specimen: the tolerance of the first one, which only
# locates the specimens, and the error above which the solver itself must locate them.
_LOCATING_TOLERANCE = 1.0
_MAX_LOCATING_ERROR = 100.0
# As a chi-squared over all the specimens. The errors of a regression are far from aligned with any one parameter.
_MAX_TOTAL_ERROR = 0.1
# In half widths of the training box. The surrogate is trained again if the posterior reaches farther.
_MAX_STABLE_COORDINATE = 1.3
_MAX_TRAINING_COUNT = 10
_MAX_SAMPLE_COUNT = 3
_TOLERANCE_REDUCTION = 0.1
_CONTAMINATION_PASS_COUNT = 2


class SpecimenFit:
    """The constructor finds the mode, a solver within its budget, and a surrogate of that solver.

    Attributes:
        has_second_mode: For each specimen, whether it has a second mode with significant mass.
    """

    def __init__(self, problem: InverseProblem, progress: ProgressCallback) -> None:
        self._progress = progress
        self.generator = np.random.default_rng(problem.sampler_settings.seed)
        self._tolerance_factor = 1.0
        self._locate_specimens(SpecimenModel(problem))
        self._refine_solver()
        self._converge_surrogate()
        self._compare_second_search()
        self._finish_refinement()

    @property
    def model(self) -> SpecimenModel:
        return self.approximation.model

    def compute_residuals(self) -> Floats:
        """Return the residuals at the mode over the noise sd, with shape (specimens, width)."""
        values = self.approximation.mode_values
        return np.nan_to_num(self.model.likelihood.standardise_residuals(values, self.surrogate(values)).residuals[0])

    def sample_posterior(self) -> tuple[SpecimenChains, CheckFailure | None]:
        """Sample the surrogate, and train it further for as long as new solves contradict it."""
        for remaining_count in reversed(range(_MAX_SAMPLE_COUNT)):
            chains = run_specimen_chains(self.approximation, self.surrogate, self.generator, self._progress)
            draws = self._select_draws(chains)
            sensitivities = Sensitivities(self.approximation, self.surrogate)
            statistics = self.solver_checks.forward.statistics
            failure = validate_surrogate(self.model, self.surrogate, draws, sensitivities, statistics, self.generator)
            if failure is None or not remaining_count:
                break
            self._tolerance_factor *= _TOLERANCE_REDUCTION
            self._converge_surrogate(draws)
        return chains, self._search_failure or failure or chains.diagnostics.check_mixing() or self._check_second_modes(
            draws
        )

    def _locate_specimens(self, model: SpecimenModel) -> None:
        self._progress("Searching for the best fit of a few specimens")
        pilot_model = SpecimenModel(model.problem, select_pilot_specimens(model))
        coarse, _ = create_coarse_forward(model.layout.restrict_problem(), self._progress)
        pilot, self._search_failure = fit_pilot(pilot_model, coarse, self.generator)
        noise_sd = _estimate_typical_noise(model, pilot)
        self.solver_checks = SolverChecks(model.layout, coarse, pilot, noise_sd, self._progress)
        forward = self.solver_checks.forward
        if coarse.problem.has_branches or forward.point_count != coarse.point_count:
            pilot = refit_with_solver(pilot, forward)

        self._progress(f"Locating all {model.specimen_count:,} specimens")
        shared_z = pilot.draw_shared_z(_TRAINING_DRAW_COUNT, self.generator, _TRAINING_SD_FACTOR)
        draws = model.compute_values(shared_z, draw_region(pilot, shared_z, model.specimen_count, self.generator))
        output_sds = np.full(model.layout.output_indices.shape, np.inf)
        output_sds[:, : model.layout.width] = np.where(model.layout.is_measured & (noise_sd > 0), noise_sd, np.inf)
        self.surrogate = Surrogate(model, forward, self._progress)
        self.surrogate.train(TrainingTarget(draws, output_sds, _LOCATING_TOLERANCE, may_split=False))
        shared_z = np.tile(pilot.shared_mode, (_CANDIDATE_COUNT, 1))
        local_z = draw_region(pilot, shared_z, model.specimen_count, self.generator)
        sites = start_from_candidates(model, self.surrogate, pilot.shared_mode, local_z)
        self.approximation, _ = optimise_sites(
            Approximation.from_sites(model, sites, pilot.shared_mode), self.surrogate
        )
        if self.surrogate.error > _MAX_LOCATING_ERROR:
            self.approximation = refit_with_solver(self.approximation, forward)
            self._train_surrogate()

    def _refine_solver(self) -> bool:
        """Refine until the checks pass and the error is within its budget. Return whether the solver has changed."""
        checks = self.solver_checks
        forward = checks.forward
        noise_sd = Sensitivities(self.approximation, self.surrogate).noise_sd
        while True:
            checks.check_specimens(self.approximation)
            self._replace_model(
                self.model.problem, checks.estimate_error(noise_sd), self.model.likelihood.contamination
            )
            has_failed = any(check.failure for check in checks.checks)
            is_adequate = not (
                has_failed or checks.is_over_budget(self.model, Sensitivities(self.approximation, self.surrogate))
            )
            if is_adequate:
                break
            if not checks.refine_solvers():
                likelihood = self.model.likelihood
                self._replace_model(
                    self.model.problem, checks.add_variation(likelihood.error), likelihood.contamination
                )
                break
        return checks.forward is not forward

    def _converge_surrogate(self, extra_draws: ValueArrays | None = None) -> None:
        """Alternate between training the surrogate at the mode, and moving the mode, until it stays in the box."""
        for _ in range(_MAX_TRAINING_COUNT):
            self._train_surrogate(extra_draws)
            values = self.approximation.mode_values
            sites = expand_likelihoods(self.model, self.surrogate, values, SMOOTH_STEP, self.approximation.sites)
            self.approximation, _ = optimise_sites(replace(self.approximation, sites=sites), self.surrogate)
            draws = self.approximation.draw_values(_CANDIDATE_COUNT, self.generator, 1.0)
            if not self.surrogate.measure_extrapolation(draws).max() > _MAX_STABLE_COORDINATE:
                return

    def _train_surrogate(self, extra_draws: ValueArrays | None = None) -> None:
        model = self.model
        sensitivities = Sensitivities(self.approximation, self.surrogate)
        effective_count = max(model.specimen_count * sensitivities.max_information_fraction, 1)
        tolerance = self._tolerance_factor * min(MAX_SPECIMEN_ERROR / 3, _MAX_TOTAL_ERROR / effective_count)
        draws = self.approximation.draw_values(_TRAINING_DRAW_COUNT, self.generator, _TRAINING_SD_FACTOR)
        if extra_draws:
            draws |= {name: np.vstack([draws[name], array]) for name, array in extra_draws.items() if len(array) > 1}
        if self.surrogate.forward is not self.solver_checks.forward:
            self.surrogate = Surrogate(model, self.solver_checks.forward, self._progress)
        self.surrogate.train(TrainingTarget(draws, sensitivities.output_sds, tolerance))

    def _replace_model(
        self, problem: InverseProblem, error: ErrorCovariance, contamination: Contamination | None
    ) -> None:
        """Continue from the present mode, with any new shared unknown at its median."""
        previous = self.approximation
        model = SpecimenModel(problem, None, error, contamination)
        z_by_name = dict(zip(previous.model.shared_priors, previous.shared_mode.tolist(), strict=True))
        z_by_name |= dict.fromkeys(model.likelihood.error_names, 0.0)
        shared_z = np.array([z_by_name.get(name, 0.0) for name in model.shared_priors])
        values = model.compute_values(shared_z[None], previous.local_mode)
        sites = expand_likelihoods(model, self.surrogate, values, SMOOTH_STEP)
        start = replace(Approximation.from_sites(model, sites, shared_z), local_mode=previous.local_mode)
        self.approximation, _ = optimise_sites(start, self.surrogate)

    def _compare_second_search(self) -> None:
        """Search again from random starts. Keep each specimen's better mode, and record any second one."""
        first = self.approximation
        model = self.model
        local_z = _TRAINING_SD_FACTOR * self.generator.standard_normal(
            (len(model.local_priors), 3, model.specimen_count)
        )
        sites = start_from_candidates(model, self.surrogate, first.shared_mode, local_z)
        sites = sites.replace_specimens(~np.isfinite(sites.log_likelihoods), first.sites)
        second_sites = optimise_sites(replace(first, sites=sites), self.surrogate)[0].sites
        is_distinct = find_distinct_sites(first.sites, second_sites)
        is_distinct &= self.surrogate.measure_extrapolation(second_sites.values)[0] <= 1
        log_ratios = compute_local_log_masses(first, second_sites) - compute_local_log_masses(first, first.sites)
        is_better = is_distinct & (log_ratios > 0)
        self.has_second_mode: Mask = is_distinct & (np.abs(log_ratios) < MAX_MODE_LOG_RATIO)
        self._second_mode_sites: Sites = second_sites.replace_specimens(is_better, first.sites)
        if is_better.any():
            self.approximation = replace(
                first, sites=first.sites.replace_specimens(is_better, second_sites)
            ).maximise_marginal()
            self._converge_surrogate()

    def _finish_refinement(self) -> None:
        while self._refine_solver():
            self._converge_surrogate()

    def has_noise_defects(self) -> bool:
        """Return whether the residuals have outliers or autocorrelation, where the blocks leave those to the data."""
        likelihood = self.model.likelihood
        residuals = self.compute_residuals()
        return bool(estimate_contamination(likelihood, residuals) or add_detected_correlation(likelihood, residuals))

    def extend_noise_model(self) -> None:
        """Allow for any outliers, and then for any autocorrelation."""
        for _ in range(_CONTAMINATION_PASS_COUNT):
            contamination = estimate_contamination(self.model.likelihood, self.compute_residuals())
            if contamination in (None, self.model.likelihood.contamination):
                break
            self._progress("Fitting again, with outliers")
            self._replace_model(self.model.problem, self.model.likelihood.error, contamination)
            self._converge_surrogate()
        likelihood = self.model.likelihood
        residuals = self.compute_residuals()
        if problem := add_detected_correlation(likelihood, residuals * ~likelihood.find_outliers(residuals)):
            self._progress("Fitting again, with correlated noise")
            self._replace_model(problem, likelihood.error, likelihood.contamination)
            self._converge_surrogate()
        self._finish_refinement()

    def _select_draws(self, chains: SpecimenChains) -> ValueArrays:
        """Return evenly spaced draws, and those at which each unknown is most extreme."""
        indices = [np.linspace(0, len(chains.shared_z) - 1, _TRAINING_DRAW_COUNT).astype(int)]
        indices += [chains.shared_z.argmin(axis=0), chains.shared_z.argmax(axis=0)]
        indices += [chains.local_z.min(axis=2).argmin(axis=1), chains.local_z.max(axis=2).argmax(axis=1)]
        selected = np.unique(np.concatenate(indices))
        return self.model.compute_values(chains.shared_z[selected], chains.local_z[:, selected])

    def _check_second_modes(self, draws: ValueArrays) -> CheckFailure | None:
        """Return a failure unless the chains have visited the second mode of each specimen that has one."""
        if not self.has_second_mode.any():
            return None
        rows = slice(self.model.solver_variable_count)
        sites = self._second_mode_sites
        offsets = self.model.evaluate_variables(draws, get_batch_size(draws))[rows] - sites.centres[rows, None]
        distances = np.einsum("ubs,uvs,vbs->bs", offsets, sites.curvatures[rows, rows], offsets)
        missed = np.flatnonzero(self.has_second_mode & (distances.min(axis=0) > MIN_MODE_SEPARATION / 4))
        if not len(missed):
            return None
        specimens = self.model.specimens
        return CheckFailure(
            FailureCode.INCOMPLETE_SAMPLE,
            f"separate values fit {specimens.column} {format_names(specimens.labels[index] for index in missed)}, and "
            "the chains found only one of them; narrow the priors, or fit each group by itself with --by",
        )


def _estimate_typical_noise(model: SpecimenModel, pilot: Approximation) -> Floats:
    """Return the noise sd for the pilot's median values, with shape (specimens, width).

    No specimen has been located yet, so the measurements stand in for the model's outputs.
    """
    values = {name: np.median(array, keepdims=True) for name, array in pilot.mode_values.items()}
    measurements = model.likelihood.measurements[None]
    return np.broadcast_to(model.likelihood.compute_noise_sd(values, measurements), measurements.shape)[0]
