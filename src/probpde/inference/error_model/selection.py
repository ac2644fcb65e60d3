"""Selects the errors of all data blocks, and states them as a problem to be fitted again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from probpde.inference.density.noise_covariance import get_block_slices
from probpde.inference.diagnostics.grouping import get_measurement_rows
from probpde.inference.diagnostics.linearised_fit import LinearisedFit
from probpde.inference.error_model.curvature import build_curvature_damping
from probpde.inference.error_model.family import Family, FamilyErrors, select_family_errors
from probpde.inference.error_model.layouts import list_layouts
from probpde.inference.error_model.regression import DRIFT, DRIFT_LENGTH, compute_drift_sd
from probpde.inference.error_model.size_mixture import build_size_mixture
from probpde.inference.error_model.sizes import POSTERIOR_DRAW_COUNT
from probpde.inference.random_streams import RandomStream, create_generator
from probpde.model.observations.data_blocks import DataBlock
from probpde.model.observations.error_structure import CorrelatedErrors, ErrorStructure, GroupEffect, SizeMixture
from probpde.model.observations.noise import group_by_quantity
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats, Indices, Mask

# Relative to its prior precision. A direction of an unknown function or of the solver's error with less is ignored.
_MIN_NUISANCE_INFORMATION = 1e-2
# The cost of the mixture is quadratic in the parameters.
_MAX_MIXTURE_PARAMETERS = 24
# Without a mixture, sizes this far up their posterior stand in for its tails.
_CONSERVATIVE_QUANTILE = 0.8
# In prior sds. A parameter whose mode is farther out may be held there against the measurements.
_MAX_TYPICAL_Z = 1.5
# In posterior sds: the width of a prior that restrains nothing.
_FLAT_PRIOR_SENSITIVITY = 1e3
# A drift's scale cannot be zero.
_NEGLIGIBLE_DRIFT_SCALE = 1e-5


class _Permissions(NamedTuple):
    """What a block's keys leave to the data."""

    has_stated_noise: bool
    may_be_correlated: bool
    may_have_outliers: bool
    may_vary: bool
    may_deviate: bool
    degrees_of_freedom: float | None

    @property
    def leaves_choice(self) -> bool:
        return self.may_be_correlated or self.may_have_outliers or self.may_vary


class SelectedFamily(NamedTuple):
    block_indices: tuple[int, ...]
    rows: Indices
    errors: FamilyErrors


@dataclass(frozen=True)
class Selection:
    problem: InverseProblem
    """With the selected errors."""
    families: Sequence[SelectedFamily]
    parameter_indices: Indices
    """The parameter of each of the families' first regressors."""
    fit: LinearisedFit
    """The fit with independent noise whose residuals were examined."""

    @property
    def has_correlated_errors(self) -> bool:
        return any(family.errors.posterior for family in self.families)


def select_errors(problem: InverseProblem, fit: LinearisedFit, location_gradients: Floats) -> Selection | None:
    """Return the errors that the residuals of `fit` show, or None if those that `problem` states explain them.

    `fit` is from `LinearisedFit.with_normal_noise`, and `location_gradients` from `compute_location_gradients`.
    """
    groups = list(_iterate_family_blocks(problem))
    selection = _select_errors(problem, fit, location_gradients, groups)
    if not (selection and selection.has_correlated_errors and (relaxed_fit := _relax_conflicting_priors(fit))):
        return selection
    # An offset or a drift can absorb a conflict with the prior, so it must also be needed without that prior.
    relaxed_selection = _select_errors(problem, relaxed_fit, location_gradients, groups)
    if relaxed_selection and relaxed_selection.has_correlated_errors:
        return selection
    if relaxed_selection is None:
        return None
    groups = [(indices, permissions._replace(may_be_correlated=False)) for indices, permissions in groups]
    return _select_errors(problem, fit, location_gradients, groups)


def _relax_conflicting_priors(fit: LinearisedFit) -> LinearisedFit | None:
    """Return `fit` with a nearly flat prior for each parameter in the tail of its own, or None if there is none."""
    assert fit.z is not None
    norms = np.linalg.norm(fit.whitened_system[:, : len(fit.z)], axis=0)
    is_conflicting = (np.abs(fit.z) > _MAX_TYPICAL_Z) & (norms > 0)
    is_conflicting[len(fit.likelihood.problem.priors) :] = False
    if not is_conflicting.any():
        return None
    factors = np.ones(len(norms))
    factors[is_conflicting] = np.maximum(_FLAT_PRIOR_SENSITIVITY / norms[is_conflicting], 1)
    return replace(fit, jacobian=fit.jacobian * factors[:, None], z=np.where(is_conflicting, 0, fit.z))


def _select_errors(
    problem: InverseProblem,
    fit: LinearisedFit,
    location_gradients: Floats,
    groups: Sequence[tuple[tuple[int, ...], _Permissions]],
) -> Selection | None:
    if not any(permissions.leaves_choice for _, permissions in groups):
        return None
    system, prior_mean, parameter_indices = _build_system(fit)
    prior_rows = np.c_[np.eye(len(prior_mean)), prior_mean]
    all_rows = [get_measurement_rows(problem, block_indices) for block_indices, _ in groups]
    fixed_system = np.delete(system, np.concatenate(all_rows), axis=1)
    fixed_gram = prior_rows.T @ prior_rows + fixed_system @ fixed_system.T
    noise_sds = fit.covariance.noise_whitening.sd[0]
    families = [
        Family(
            list_layouts(problem, block_indices),
            system[:, rows],
            len(parameter_indices),
            permissions.may_deviate * location_gradients[:, rows] / noise_sds[rows],
            _compute_typical_sd(noise_sds[rows], problem.censoring[rows] != 0),
            noise_sds[rows],
            fit.fitted_values[rows],
            *permissions,
        )
        for (block_indices, permissions), rows in zip(groups, all_rows, strict=True)
    ]
    has_mixture = not problem.functions and 0 < len(parameter_indices) <= _MAX_MIXTURE_PARAMETERS
    generator = create_generator(problem, RandomStream.ERROR_MODEL)
    all_errors = _select_jointly(families, fixed_gram, 0.5 if has_mixture else _CONSERVATIVE_QUANTILE, generator)
    if all(errors.is_independent for errors in all_errors):
        return None

    selected = [SelectedFamily(*family) for family in zip(dict(groups), all_rows, all_errors, strict=True)]
    mixture: SizeMixture | None = None
    if has_mixture and any(errors.posterior for errors in all_errors):
        mixture = build_size_mixture(
            fixed_gram + sum(map(_stack_grams, all_errors)),
            prior_mean[: len(parameter_indices)],
            fit.jacobian[parameter_indices, : len(fit.residuals)] * (problem.censoring == 0),
            fit.values,
            fit.fitted_values,
        )
    structure = ErrorStructure(
        tuple(_build_correlated_errors(problem, family) for family in selected if family.errors.posterior),
        mixture,
        tuple(filter(None, (build_curvature_damping(family.errors, family.rows) for family in selected))),
        sum(errors.log_occam_factor for errors in all_errors),
    )
    problem = replace(problem, data_blocks=_scale_noise(problem, selected), error_structure=structure)
    return Selection(problem, selected, parameter_indices, fit)


def _compute_typical_sd(noise_sds: Floats, is_censored: Mask) -> float:
    return float(noise_sds.min() if is_censored.all() else np.median(noise_sds[~is_censored]))


def _get_permissions(problem: InverseProblem, block: DataBlock) -> _Permissions | None:
    """Return None if the block's keys fully specify its errors."""
    if block.correlation or block.covariance is not None:
        return None
    may_vary = problem.spec.data[block.index].noise is None
    # These fits do not take their outputs from `ForwardModel`, which damps the curvature that deviations need.
    may_deviate = not (problem.functions or problem.systems[0].monotone_split)
    has_stated_noise = block.noise_names.isdisjoint(problem.priors)
    return _Permissions(
        has_stated_noise,
        block.may_be_correlated,
        block.may_have_outliers,
        may_vary,
        may_deviate,
        block.degrees_of_freedom,
    )


def _iterate_family_blocks(problem: InverseProblem) -> Iterator[tuple[tuple[int, ...], _Permissions]]:
    for block_indices in group_by_quantity(problem.data_blocks):
        indices_by_permissions: dict[_Permissions, list[int]] = {}
        for index in block_indices:
            if permissions := _get_permissions(problem, problem.data_blocks[index]):
                indices_by_permissions.setdefault(permissions, []).append(index)
        yield from ((tuple(indices), permissions) for permissions, indices in indices_by_permissions.items())


def _build_system(fit: LinearisedFit) -> tuple[Floats, Floats, Indices]:
    """Return the whitened regressors and residuals as rows, the regressors' prior mean, and the parameters among them.

    The other regressors are the principal directions of the unknown functions and of the solver's error.
    """
    system = np.nan_to_num(fit.whitened_system.T)
    parameter_count = min(len(fit.likelihood.problem.priors), len(fit.jacobian))
    parameter_indices = np.flatnonzero(system[:parameter_count].any(axis=1))
    others = system[parameter_count:-1]
    eigenvalues, eigenvectors = np.linalg.eigh(others @ others.T)
    basis = eigenvectors[:, eigenvalues > _MIN_NUISANCE_INFORMATION].T
    prior_mean = np.r_[fit.prior_mean[parameter_indices], basis @ fit.prior_mean[parameter_count:]]
    return np.vstack([system[parameter_indices], basis @ others, system[-1]]), prior_mean, parameter_indices


def _select_jointly(
    families: Sequence[Family], fixed_gram: Floats, quantile: float, generator: np.random.Generator
) -> list[FamilyErrors]:
    """Select each family's errors given the others'.

    One family's defect shifts the parameters, and so makes the others misfit. The worst is therefore taken first, and
    each is selected again once all have been.
    """
    grams = [family.system @ family.system.T for family in families]
    all_errors: dict[int, FamilyErrors] = {}
    order = sorted(range(len(families)), key=lambda index: -_compute_autocovariance(families[index]))
    for _ in range(min(len(families), 2)):
        for index in order:
            other_gram = fixed_gram + sum(gram for other, gram in enumerate(grams) if other != index)
            errors = all_errors[index] = select_family_errors(families[index], other_gram, quantile, generator)
            grams[index] = errors.regression.gram if errors.is_independent else errors.evaluation.grams[0]
        if all(errors.is_independent for errors in all_errors.values()):
            break
    return [all_errors[index] for index in range(len(families))]


def _compute_autocovariance(family: Family) -> float:
    """Return the lag-1 autocovariance of the residuals."""
    residuals = family.system[-1, family.layouts[0].order]
    return float(residuals[1:] @ residuals[:-1]) / len(residuals)


def _stack_grams(errors: FamilyErrors) -> Floats:
    """Return the family's information in the likelihood, and then for each draw of its sizes."""
    representative = errors.evaluation.grams * (errors.evaluation.white_sds[0] / errors.white_sd) ** 2
    if not errors.posterior:
        return np.repeat(representative, 1 + POSTERIOR_DRAW_COUNT, axis=0)
    return np.vstack([representative, errors.regression.evaluate_sizes(errors.posterior.draws).grams])


def _build_correlated_errors(problem: InverseProblem, family: SelectedFamily) -> CorrelatedErrors:
    """Censored rows have no part in them, since their likelihood needs independent noise; see `_scale_noise`."""
    regression = family.errors.regression
    sizes = family.errors.sizes
    rows = family.rows[regression.layout.order]
    is_exact = problem.censoring[rows] == 0
    drift = regression.build_drift(sizes[DRIFT], sizes[DRIFT_LENGTH])
    if drift:
        drift = replace(drift, scales=np.where(is_exact, drift.scales, _NEGLIGIBLE_DRIFT_SCALE))
    effects = tuple(GroupEffect(effect.starts, effect.pattern * is_exact) for effect in regression.build_effects(sizes))
    return CorrelatedErrors(rows, drift, effects)


def _compute_censored_factors(errors: FamilyErrors, is_censored: Mask) -> Floats:
    """Return factors that widen the noise of censored rows, in place of the correlated errors that they lack.

    Together, a group's censored rows then constrain its common error no more than one row would.
    """
    layout = errors.layout
    sizes = errors.sizes
    is_censored = is_censored[layout.order]
    variances = sum(effect.pattern**2 for effect in errors.regression.build_effects(sizes))
    variances = variances + compute_drift_sd(sizes[DRIFT], sizes[DRIFT_LENGTH]) ** 2
    counts = np.bincount(layout.group_indices, is_censored)[layout.group_indices]
    return np.sqrt(1 + is_censored * counts * variances)[np.argsort(layout.order)]


def _scale_noise(problem: InverseProblem, families: Sequence[SelectedFamily]) -> tuple[DataBlock, ...]:
    """Return the data blocks with the families' factors on their noise.

    Families that share an estimated sd get their ratio from the selection, since the fit can only scale them together.
    Beside correlated errors, Student t noise becomes Gaussian with the variances of reweighted least squares.
    """
    blocks = list(problem.data_blocks)
    block_slices = get_block_slices(problem)
    scales = np.ones(block_slices[-1].stop)
    reference_sds: dict[frozenset[str], float] = {}
    for block_indices, rows, errors in families:
        scales[rows] = errors.variances.scales if errors.family.degrees_of_freedom else errors.variances.factors
        if errors.posterior:
            scales[rows] = errors.variances.factors * _compute_censored_factors(errors, problem.censoring[rows] != 0)
            for index in block_indices:
                blocks[index] = replace(blocks[index], degrees_of_freedom=None)
        if errors.family.has_stated_noise:
            scales[rows] *= errors.white_sd
        elif errors.family.may_vary:
            sd = errors.unit * errors.white_sd
            scales[rows] *= sd / reference_sds.setdefault(blocks[block_indices[0]].noise_names, sd)
    return tuple(
        replace(block, noise_scales=scales[rows]) if np.any(scales[rows] != 1) else block
        for block, rows in zip(blocks, block_slices, strict=True)
    )
