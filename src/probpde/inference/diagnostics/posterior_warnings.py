"""Warnings about what a posterior implies for the model, the priors and the data. None is a failed verification."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from probpde.errors import ResultWarning, WarningCode, format_names
from probpde.inference.density.posterior_density import PosteriorDensity
from probpde.inference.diagnostics.identifiability import find_identifiable_combinations, find_unidentifiable_directions
from probpde.inference.optimisation.modes import AbstractMode
from probpde.model.problem import InverseProblem
from probpde.numerics.arrays import Floats
from probpde.numerics.formatting import format_with_sd

# This median of z is an AR(1) coefficient of 0.9998. Any smaller one, down to zero, is consistent with its prior.
_MAX_CORRELATION_Z = 3.5
# A posterior median beyond this many prior sds conflicts with any prior.
_MAX_PRIOR_Z = 3.5
# A posterior that is concentrated at a finite bound has a long tail in z, and one that is only near the bound does
# not. So a conflict with a bound needs both a median and an sd of z above these values.
_MIN_BOUND_Z = 1.8
_MIN_BOUND_Z_SD = 0.15
# A marginal is multimodal if its density is lower by this factor than somewhere on each side.
_MIN_MODE_DENSITY_RATIO = 8
# Solver error is reported if it is more than this fraction of a posterior variance.
_MAX_SOLVER_VARIANCE_FRACTION = 0.1
# A parameter is named if its squared projection on the unidentifiable directions exceeds this.
_MIN_UNIDENTIFIABLE_FRACTION = 1e-3
_MAX_LISTED_COMBINATIONS = 6


def iterate_posterior_warnings(
    target: PosteriorDensity, modes: Sequence[AbstractMode], z: Floats
) -> Iterator[ResultWarning]:
    """Yield the warnings `multimodal`, `unidentifiable` and `prior-edge`.

    Args:
        target: The density that was sampled.
        modes: Its significant modes, heaviest first.
        z: Shape (draws, parameters), in standard normal coordinates.
    """
    problem = target.forward.problem
    if len(modes) > 1:
        yield from iterate_multimodality_warnings(problem, z)
    yield from _iterate_identifiability_warnings(problem, find_unidentifiable_directions(problem, modes[0], z), z)
    yield from iterate_prior_edge_warnings(problem, z)


def iterate_multimodality_warnings(problem: InverseProblem, z: Floats) -> Iterator[ResultWarning]:
    """Yield a warning if the draws `z`, of shape (draws, parameters), have a multimodal marginal."""
    names = [name for name, draws in zip(problem.priors, z.T, strict=True) if _is_multimodal(draws)]
    if names:
        yield ResultWarning(
            WarningCode.MULTIMODAL,
            f"The posterior of {format_names(names)} is multimodal: separate values fit the measurements, so the mean "
            "and sd are poor summaries. See the plots.",
        )


def iterate_solver_error_warnings(
    problem: InverseProblem, error_fractions: Mapping[str, float], resolution: str
) -> Iterator[ResultWarning]:
    """Yield a warning if solver error is a significant fraction of any posterior variance.

    Args:
        problem: The problem that was fitted.
        error_fractions: That fraction for each unknown.
        resolution: The discretisation, for the message, such as "200 points".
    """
    unknowns = (*problem.priors, *problem.functions)
    names = [name for name in unknowns if error_fractions[name] > _MAX_SOLVER_VARIANCE_FRACTION]
    if not names:
        return
    if problem.sampler_settings.likelihood == "plug-in":
        yield ResultWarning(
            WarningCode.PLUG_IN,
            f"The plug-in likelihood ignores solver error, which is significant with {resolution}: "
            f"the credible intervals for {format_names(names)} are too narrow and may exclude the true value.",
        )
    else:
        yield ResultWarning(
            WarningCode.COARSE_SOLVER,
            f"With {resolution}, solver error widens the credible intervals for {format_names(names)}. "
            "A finer discretisation would narrow them.",
        )


def _iterate_identifiability_warnings(
    problem: InverseProblem, directions: Floats, z: Floats
) -> Iterator[ResultWarning]:
    """`directions` has the unidentifiable directions as columns."""
    direction_count = directions.shape[1]
    if not direction_count:
        return
    draws_by_formula = find_identifiable_combinations(problem, z, directions)
    names_in_formulas = set(re.findall(r"[^\s*/^()]+", " ".join(draws_by_formula)))
    fractions = (directions**2).sum(axis=1)
    names = [
        name
        for name, fraction in zip(problem.priors, fractions, strict=True)
        if fraction > _MIN_UNIDENTIFIABLE_FRACTION or name in names_in_formulas
    ]
    verb = "separately identify" if len(names) > direction_count else "constrain"
    sentences = [f"The measurements do not {verb} {format_names(names)}: the priors decide."]
    if draws_by_formula:
        estimates = [
            f"{formula} = {format_with_sd(draws.mean(), draws.std())}" for formula, draws in draws_by_formula.items()
        ]
        sentences.append(f"They do fix {', '.join(estimates[:_MAX_LISTED_COMBINATIONS])}.")
    sentences.append("Fix one, or measure more.")
    yield ResultWarning(WarningCode.UNIDENTIFIABLE, " ".join(sentences))


def iterate_prior_edge_warnings(problem: InverseProblem, z: Floats) -> Iterator[ResultWarning]:
    correlation_names = {block.correlation.parameter for block in problem.data_blocks if block.correlation}
    for (name, prior), draws in zip(problem.priors.items(), z.T, strict=True):
        median = float(np.median(draws))
        if name in correlation_names:
            if median > _MAX_CORRELATION_Z:
                yield ResultWarning(
                    WarningCode.PRIOR_EDGE,
                    f"The autocorrelation coefficient {name} is estimated at 1, so differences between measurements "
                    'are treated as almost exact. If `noise` is conservative, omit it, or set correlation = "none".',
                )
        elif _is_at_prior_edge(prior.support[int(median > 0)], median, draws):
            side = "upper" if median > 0 else "lower"
            yield ResultWarning(
                WarningCode.PRIOR_EDGE,
                f"The posterior of {name} is concentrated at the {side} edge of its prior, {prior}. Check that prior.",
            )


def _is_at_prior_edge(bound: float, median_z: float, z: Floats) -> bool:
    """`bound` is the end of the prior's support on the side of `median_z`, and may be infinite."""
    if abs(median_z) > _MAX_PRIOR_Z:
        return True
    return bool(np.isfinite(bound) and abs(median_z) > _MIN_BOUND_Z and z.std() > _MIN_BOUND_Z_SD)


def _is_multimodal(draws: Floats) -> bool:
    """Return whether an interval of low density has dense intervals, and at least 2% of the draws, on both sides."""
    quantiles = np.quantile(draws, np.linspace(0.005, 0.995, 100))
    spacings = np.diff(quantiles)
    min_spacings_below = np.minimum.accumulate(spacings)
    min_spacings_above = np.minimum.accumulate(spacings[::-1])[::-1]
    dense_spacings = np.maximum(min_spacings_below[:-2], min_spacings_above[2:])
    return bool(np.any(spacings[1:-1] > _MIN_MODE_DENSITY_RATIO * dense_spacings))
