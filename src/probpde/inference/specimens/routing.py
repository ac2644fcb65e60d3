"""The choice between a fit of specimens and an ordinary fit, which has the fuller error model and diagnostics."""

from collections import Counter

from probpde.errors import InputError, create_unsupported_error
from probpde.model.building.input_readers import Recording
from probpde.model.building.regrouping import (
    describe_expansion_limit,
    expand_specimens,
    pool_experiments,
    pool_sensors,
)
from probpde.model.priors.hierarchy import get_parent_names
from probpde.model.problem import InverseProblem

# Of specimens with independent priors: with no more unknowns of their own than this, an ordinary fit is quick.
_MAX_ORDINARY_LOCAL_COUNT = 4
# Of experiments or sensors in a hierarchy: with more, its funnel slows or defeats the ordinary samplers.
_MAX_ORDINARY_MEMBER_COUNT = 3
# Of groups that differ only in their covariates. Each would be solved at every step of an ordinary fit.
_MAX_ORDINARY_COVARIATE_COUNT = 12


def choose_formulation(problem: InverseProblem, recording: Recording) -> InverseProblem:
    """Return a template for `infer_specimens`, or else an ordinary problem. Both have the posterior of `problem`."""
    specimens = problem.specimens
    if specimens is None:
        return (None if _find_unsupported_feature(problem) else _pool_hierarchy(problem, recording)) or problem
    if not problem.data_blocks:
        raise InputError("data: there are no measurements; add a [[data]] block, or use `solve`")
    limit = describe_expansion_limit(problem)
    if feature := _find_unsupported_feature(problem):
        if limit:
            raise create_unsupported_error(f"{feature} together with {limit}")
        return expand_specimens(problem, recording, feature)
    if specimens.local_names:
        is_small = len(specimens) * len(specimens.local_names) <= _MAX_ORDINARY_LOCAL_COUNT
        is_small &= not _is_hierarchical(problem)
    else:
        is_small = (
            len(specimens) <= _MAX_ORDINARY_COVARIATE_COUNT or problem.priors.keys() <= specimens.covariates.keys()
        )
    return expand_specimens(problem, recording, "infer") if is_small and not limit else problem


def _find_unsupported_feature(problem: InverseProblem) -> str | None:
    settings = problem.sampler_settings
    if problem.functions:
        return "unknown functions"
    if problem.noisy_tables:
        return "the noise of a lookup table (which `noise = 0` rules out)"
    if any(block.covariance is not None for block in problem.data_blocks):
        return "`covariance`"
    if settings.method not in ("auto", "mcmc"):
        return f'the sampler method "{settings.method}"'
    return "the plug-in likelihood" if settings.likelihood == "plug-in" else None


def _is_hierarchical(template: InverseProblem) -> bool:
    """Return whether a local parameter's prior has a shared parent, or the equations spell out such a prior."""
    specimens = template.specimens
    assert specimens is not None
    local_names = set(specimens.local_names)
    shared_names = template.priors.keys() - local_names - specimens.covariates.keys()
    name_sets = [{symbol.name for symbol in formula.free_symbols} for formula in specimens.solver_inputs]
    name_sets += [{name, *get_parent_names(template.priors[name])} for name in local_names]
    return any(names & local_names and names & shared_names for names in name_sets)


def _pool_hierarchy(problem: InverseProblem, recording: Recording) -> InverseProblem | None:
    template = None
    if len(problem.experiments) > _MAX_ORDINARY_MEMBER_COUNT:
        template = pool_experiments(problem, recording)
    else:
        counts = Counter(
            parameter.per
            for name, prior in problem.priors.items()
            if get_parent_names(prior) and (parameter := problem.spec.parameters.get(name.partition("[")[0]))
        )
        for column, count in counts.most_common(1):
            if column and count > _MAX_ORDINARY_MEMBER_COUNT:
                template = pool_sensors(problem, recording, column)
    return template if template and _is_hierarchical(template) else None
