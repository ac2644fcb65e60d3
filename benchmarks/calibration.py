"""Does the sd of `probpde.solve` cover its error? A seeded study of random problems.

    python benchmarks/calibration.py [--study linear] [--first 0] [--count 240] [--family NAME] [--workers 2]
                                     [--seed N ...] [--engine NAME] [--timeout SECONDS] [--cache DIR] [--verbose]

Every problem is solved with the default settings, except that the parts and textbook studies draw a tolerance of 1e-2
or 1e-3. z is the RMS of error / sd over random points, for the worst field, with the reference's own error added to the
sd. In the nonlinear study it is also for the worst of the known solutions, and infinite if one of them was not found.
Times are CPU seconds to load and solve. The exit status is 1 if a criterion fails.
"""

import argparse
import inspect
import re
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import finite_elements
import harness
import heat_kernels
import manufactured
import nonlinear
import numpy as np
import parts
import parts_formulas
import parts_kernels
import random_cases
import textbook
import textbook_degenerate
import textbook_electrochemistry
import textbook_phase_change
import textbook_populations
import textbook_reactions
import textbook_schemes
import textbook_soils
import textbook_sorption
import textbook_waves
import transient
import transient_laplace

# Each family is a function that draws a case, and its arguments after the random generator.
LINEAR_FAMILIES = {
    "smooth-1d": (manufactured.draw_smooth, "x"),
    "smooth-2d": (manufactured.draw_smooth, "xy"),
    "smooth-3d": (manufactured.draw_smooth, "xyz"),
    "shape-2d": (manufactured.draw_smooth, "xy", random_cases.draw_shaped_region),
    "shape-3d": (manufactured.draw_smooth, "xyz", random_cases.draw_shaped_region),
    "boundary-layer-1d": (manufactured.draw_boundary_layer, "x"),
    "boundary-layer-2d": (manufactured.draw_boundary_layer, "xy"),
    "periodic": (manufactured.draw_periodic,),
    "axisymmetric": (manufactured.draw_axisymmetric,),
    "elasticity": (manufactured.draw_elasticity,),
    "beam": (manufactured.draw_clamped, "x"),
    "plate": (manufactured.draw_clamped, "xy"),
    "coupled": (manufactured.draw_coupled,),
    "wall": (manufactured.draw_layered_slab,),
    "inclusion-2d": (manufactured.draw_inclusion, "xy"),
    "inclusion-3d": (manufactured.draw_inclusion, "xyz"),
    "point-source-2d": (manufactured.draw_point_source, "xy"),
    "point-source-3d": (manufactured.draw_point_source, "xyz"),
    "wedge": (manufactured.draw_wedge,),
    "fem-1d": (finite_elements.draw_box, "x"),
    "fem-box": (finite_elements.draw_box, "xy"),
    "fem-split-face": (finite_elements.draw_split_face,),
    "fem-notch": (finite_elements.draw_notch,),
    "fem-hole": (finite_elements.draw_hole,),
    "fem-jump": (finite_elements.draw_jump,),
    "fem-patch": (finite_elements.draw_patch,),
}
NONLINEAR_FAMILIES = {
    "eikonal-1d": (nonlinear.draw_eikonal, "x"),
    "eikonal-2d": (nonlinear.draw_eikonal, "xy"),
    "bratu": (nonlinear.draw_bratu, 0.03, 0.97),
    "bratu-fold": (nonlinear.draw_bratu, 1e-4, 3e-2),
    "bratu-disc": (nonlinear.draw_bratu_disc,),
    "semilinear-1d": (nonlinear.draw_semilinear, "x"),
    "semilinear-2d": (nonlinear.draw_semilinear, "xy"),
    "semilinear-shape": (nonlinear.draw_semilinear, "xy", random_cases.draw_shaped_region),
    "semilinear-3d": (nonlinear.draw_semilinear, "xyz"),
    "radiating-slab": (nonlinear.draw_radiating_slab,),
    "radiating-plate": (nonlinear.draw_radiating_plate,),
    "aquifer-1d": (nonlinear.draw_aquifer, "x"),
    "aquifer-2d": (nonlinear.draw_aquifer, "xy"),
    "burgers": (nonlinear.draw_burgers,),
    "minimal-surface": (nonlinear.draw_minimal_surface,),
    "p-laplace": (nonlinear.draw_p_laplace,),
    "wall": (nonlinear.draw_layered_slab,),
    "positive": (nonlinear.draw_log_concentration,),
    "reacting-pair": (nonlinear.draw_reacting_pair,),
    "kovasznay": (nonlinear.draw_kovasznay,),
    "allen-cahn": (nonlinear.draw_allen_cahn,),
    "buckling": (nonlinear.draw_buckling,),
}
TIME_FAMILIES = {
    "smooth-1d": (transient.draw_smooth, "x"),
    "smooth-2d": (transient.draw_smooth, "xy"),
    "shape-2d": (transient.draw_smooth, "xy", random_cases.draw_shaped_region),
    "smooth-3d": (transient.draw_smooth, "xyz"),
    "quench-1d": (transient_laplace.draw_quench, "x"),
    "quench-2d": (transient_laplace.draw_quench, "xy"),
    "radial": (transient_laplace.draw_radial,),
    "initial-step": (transient.draw_initial_step,),
    "narrow-feature": (transient.draw_narrow_feature,),
    "tracer": (transient_laplace.draw_tracer,),
    "mobile-immobile": (transient_laplace.draw_mobile_immobile,),
    "pumping": (transient_laplace.draw_pumping, "constant"),
    "pumping-schedule": (transient_laplace.draw_pumping, "schedule"),
    "pumping-storage": (transient_laplace.draw_pumping, "storage"),
    "stirred-bath": (transient_laplace.draw_stirred_bath,),
    "narrow-pulse": (transient_laplace.draw_narrow_pulse,),
    "flux-impulse": (transient_laplace.draw_flux_impulse,),
    "source-impulse": (transient.draw_source_impulse,),
    "release-1d": (transient.draw_point_release, "x"),
    "release-2d": (transient.draw_point_release, "xy"),
    "logged-boundary": (transient_laplace.draw_logged_boundary,),
    "steady-start": (transient_laplace.draw_steady_start,),
    "wall": (transient_laplace.draw_layered_slab,),
    "periodic-wave": (transient.draw_periodic_wave,),
    "reflected-wave": (transient.draw_reflected_wave,),
    "damped-wave": (transient.draw_vibration, "x", 2),
    "membrane": (transient.draw_vibration, "xy", 2),
    "beam": (transient.draw_vibration, "x", 4),
    "burgers": (transient.draw_burgers,),
    "fisher": (transient.draw_fisher,),
    "nonlinear-diffusion": (transient.draw_nonlinear_diffusion,),
}
# These functions return a `parts.Part`.
PART_FAMILIES = {
    "edge": (parts_formulas.draw_reentrant_edge, "xyz"),
    "notch": (parts_formulas.draw_notch,),
    "strip-contact": (parts_formulas.draw_strip_contact,),
    "disc-contact": (parts_formulas.draw_disc_contact,),
    "sphere": (parts_formulas.draw_inclusion, 3),
    "fibre": (parts_formulas.draw_inclusion, 2),
    "coated-sphere": (partial(parts_formulas.draw_inclusion, is_coated=True), 3),
    "coated-plate": (parts_kernels.draw_coated_plate, "xyz"),
    "heat-spreader": (parts_kernels.draw_heat_spreader,),
    "fin": (parts_kernels.draw_fin,),
    "drilled-block": (parts_formulas.draw_drilled_block,),
    "kirchhoff-block": (partial(parts_formulas.draw_drilled_block, is_nonlinear=True),),
    "dipping-aquifer": (parts_formulas.draw_dipping_aquifer,),
    "thick-cylinder": (parts_formulas.draw_thick_cylinder,),
    "cavity": (parts_formulas.draw_spherical_cavity,),
    "plate-bending": (parts_formulas.draw_plate_bending,),
    "edge-2d-time": (partial(parts_formulas.draw_reentrant_edge, is_transient=True), "xy"),
    "edge-3d-time": (partial(parts_formulas.draw_reentrant_edge, is_transient=True), "xyz"),
    "quenched-brick": (parts_kernels.draw_quenched_brick, "xyz"),
    "kirchhoff-quench": (partial(parts_kernels.draw_quenched_brick, is_nonlinear=True), "xy"),
    "billet-rz": (parts_kernels.draw_quenched_cylinder, "rz"),
    "billet-3d": (parts_kernels.draw_quenched_cylinder, "xyz"),
    "composite-2d": (parts_kernels.draw_quenched_composite, "xy"),
    "composite-3d": (parts_kernels.draw_quenched_composite, "xyz"),
    "heated-block": (parts_kernels.draw_heated_block, "xyz"),
    "modulated-plate": (partial(parts_kernels.draw_heated_block, is_periodic=True, is_thin=True), "xyz"),
    "periodic-coating": (partial(parts_kernels.draw_coated_plate, is_transient=True), "xy"),
    "spill-2d": (parts_kernels.draw_plume, "xy"),
    "spill-3d": (parts_kernels.draw_plume, "xyz"),
    "leak-2d": (partial(parts_kernels.draw_plume, is_continuous=True), "xy"),
    "leak-3d": (partial(parts_kernels.draw_plume, is_continuous=True), "xyz"),
    "partial-well": (parts_kernels.draw_partial_well,),
}
# One module for each field of application. These functions return a `textbook.TextbookProblem`.
TEXTBOOK_MODULES = (
    textbook_reactions,
    textbook_soils,
    textbook_sorption,
    textbook_electrochemistry,
    textbook_phase_change,
    textbook_degenerate,
    textbook_waves,
    textbook_populations,
)
# The fields alternate, so that any eight consecutive seeds have one problem from each.
TEXTBOOK_FAMILIES = dict(
    family for row in zip(*(module.FAMILIES.items() for module in TEXTBOOK_MODULES), strict=True) for family in row
)
FAMILIES = {
    "linear": LINEAR_FAMILIES,
    "nonlinear": NONLINEAR_FAMILIES,
    "time": TIME_FAMILIES,
    "parts": {name: (parts.draw_case, *family) for name, family in PART_FAMILIES.items()},
    "textbook": {name: (textbook.draw_case, draw) for name, draw in TEXTBOOK_FAMILIES.items()},
}
# The seed, modulo the length of the cycle, selects the family.
FAMILY_CYCLES = {
    "linear": [*LINEAR_FAMILIES, "fem-1d", "shape-2d"],
    "nonlinear": [*NONLINEAR_FAMILIES],
    "time": [*TIME_FAMILIES],
    "parts": [*PART_FAMILIES],
    "textbook": [*TEXTBOOK_FAMILIES],
}
_FAMILY_MODULES = {
    "linear": [manufactured, finite_elements],
    "nonlinear": [nonlinear],
    "time": [transient, transient_laplace],
    "parts": [transient, transient_laplace, heat_kernels, parts, parts_formulas, parts_kernels],
    "textbook": [transient_laplace, parts, textbook, textbook_schemes],
}
# The largest RMS error, as a fraction of a solution's standard deviation, at which a branch matches that solution.
_MAX_BRANCH_ERROR = 0.5
# A message that states or suggests that the solution is unbounded.
_BLOW_UP_PATTERN = re.compile(r"blows? up|blow-up|unbounded|without bound")


class Criteria(NamedTuple):
    """The sd covers the error, nearly every problem is verified, and the sd is not too conservative."""

    default_seed_count: int = 240
    max_verified_z: float = 3
    min_verified_fraction: float = 0.95
    min_median_z: float | None = 0.1
    max_median_seconds: float | None = None
    forbids_blow_up: bool = False


CRITERIA = dict.fromkeys(FAMILIES, Criteria()) | {
    "parts": Criteria(default_seed_count=100, min_verified_fraction=0.97, min_median_z=0.2, max_median_seconds=5),
    "textbook": Criteria(default_seed_count=200, min_verified_fraction=0.97, min_median_z=None, forbids_blow_up=True),
}


@dataclass
class CaseResult:
    seed: int
    family: str
    dimension: int
    tolerance: float | None = None  # None for the default
    verified: bool = False
    crashed: bool = False
    reports_blow_up: bool = False
    engine: str = "-"
    unknown_count: int = 0
    branch_count: int = 0  # counted in the nonlinear study only
    seconds: float = 0.0
    error: float = np.nan  # this and the sd are RMS values, as fractions of the field's standard deviation
    sd: float = np.nan
    z: float = np.nan
    note: str = ""

    def __str__(self):
        status = harness.format_status(self)
        branches = f"{self.branch_count} branches " if self.branch_count else ""
        tolerance = f"tolerance {self.tolerance:.0e} " if self.tolerance else ""
        return (
            f"{self.seed:4} {self.family:19} {self.dimension}-D {tolerance}{status:10} {self.engine:8} "
            f"{self.unknown_count:7} unknowns {branches}"
            f"{self.seconds:5.1f} s  error {self.error:7.1e}  sd {self.sd:7.1e}  z {self.z:5.2f}  {self.note[:160]}"
        )


def get_family(seed, study="linear"):
    cycle = FAMILY_CYCLES[study]
    return cycle[seed % len(cycle)]


def draw_case(seed, study="linear"):
    draw, *arguments = FAMILIES[study][get_family(seed, study)]
    return draw(np.random.default_rng(seed), *arguments)


def load_cached_case(seed, cache_directory, study="linear"):
    family = get_family(seed, study)
    name = f"{seed}-{family}"
    source_files = [module.__file__ for module in (random_cases, *_FAMILY_MODULES[study])]
    if study == "textbook":
        source_files.append(inspect.getfile(TEXTBOOK_FAMILIES[family]))
    return harness.load_or_compute(lambda: draw_case(seed, study), cache_directory, name, source_files)


def score_field(solution, case, field, solution_index=0):
    """Return z, the relative error and the relative sd. NaN counts as infinite."""
    exact = np.atleast_2d(case.exact[field])
    field_sd = exact[solution_index].std() or exact.std()  # one of several solutions may be zero
    error = (solution.mean(case.points, field) - exact[solution_index]) / field_sd
    sd = solution.sd(case.points, field) / field_sd
    z = error / np.hypot(sd, case.reference_error)
    scores = np.array([harness.compute_rms(values) for values in (z, error, sd)])
    return np.where(np.isnan(scores), np.inf, scores).tolist()


def score_branches(branches, case):
    """Return the scores of the worst known solution against its nearest branch. A branch matches at most one."""
    solution_count = len(np.atleast_2d(next(iter(case.exact.values()))))
    # The axes: known solution, branch, field, and (z, error, sd).
    scores = np.array(
        [
            [[score_field(branch, case, field, index) for field in case.exact] for branch in branches]
            for index in range(solution_count)
        ]
    )
    distances = scores[..., 1].max(axis=2)
    worst_scores = []
    for index, nearest in enumerate(distances.argmin(axis=1)):
        z, error, sd = max(scores[index, nearest].tolist())
        is_matched = distances[index, nearest] < _MAX_BRANCH_ERROR and distances[:, nearest].argmin() == index
        worst_scores.append([z if is_matched else np.inf, error, sd])
    return max(worst_scores)


def count_unknowns(solution, case):
    """Return the size of the spatial discretisation. For collocation it is the interior points times the fields."""
    solver = solution._branch_solution.solver
    return int(solver.description.get("unknowns", len(solution.points) * len(case.problem_arguments["fields"])))


def run_case(seed, cache_directory=None, study="linear", engine=None, timeout_seconds=None):
    # Here, so that drawing a case does not depend on the package under test, and before any fork, to keep it untimed.
    from probpde import solve  # noqa: F401

    case = load_cached_case(seed, cache_directory, study) if cache_directory else draw_case(seed, study)
    settings = case.problem_arguments.get("solver", {}) | ({"engine": engine} if engine else {})
    case = case._replace(problem_arguments=case.problem_arguments | {"solver": settings})
    dimension = len(case.problem_arguments["domain"].keys() - {"t"})
    result = CaseResult(seed, get_family(seed, study), dimension, settings.get("tolerance"))
    if timeout_seconds is None:
        return solve_case(case, study, result)
    try:
        return harness.run_with_cpu_timeout(lambda: solve_case(case, study, result), timeout_seconds)
    except TimeoutError as error:
        return replace(result, seconds=timeout_seconds, note=harness.format_exception(error))
    except ChildProcessError as error:
        return replace(result, crashed=True, note=harness.format_exception(error))


def solve_case(case, study, result):
    """Fill in `result` and return it."""
    import probpde

    start = time.process_time()
    try:
        solution = probpde.solve(probpde.Problem(**case.problem_arguments), strict=False)
        result.seconds = time.process_time() - start
        if study == "nonlinear":
            result.branch_count = len(solution.branches)
            result.z, result.error, result.sd = score_branches(solution.branches, case)
        else:
            result.z, result.error, result.sd = max(score_field(solution, case, field) for field in case.exact)
        result.engine = solution.engine
        result.unknown_count = count_unknowns(solution, case)
        result.note = next((warning.message for warning in solution.warnings), "")
        result.reports_blow_up = any(_BLOW_UP_PATTERN.search(warning.message) for warning in solution.warnings)
        result.verified = bool(solution.verified)
    except Exception as error:
        result.seconds = time.process_time() - start
        result.crashed = not isinstance(error, probpde.UnresolvedError)
        result.note = harness.format_exception(error)
        result.reports_blow_up = bool(_BLOW_UP_PATTERN.search(result.note))
    return result


def compute_median_z(results):
    return np.median([result.z for result in results if not np.isnan(result.z)] or [np.nan])


def print_table(results, study):
    print("| Family | Problems | Verified | Median z | Largest verified z | Median seconds | Largest seconds |")
    print("|---|" + "---:|" * 6)
    for name in [*FAMILIES[study], "all"]:
        group = [result for result in results if name in (result.family, "all")]
        if not group:
            continue
        verified_z = [result.z for result in group if result.verified]
        seconds = [result.seconds for result in group]
        print(
            f"| {name} | {len(group)} | {len(verified_z)} | {compute_median_z(group):.2f} "
            f"| {max(verified_z, default=np.nan):.2f} | {np.median(seconds):.1f} | {max(seconds):.1f} |"
        )


def format_seeds(seeds):
    return f"seeds {seeds}" if seeds else "none"


def print_report(results, study="linear"):
    """Print the table, the crashes and the criteria, and return whether all the criteria are met."""
    print_table(results, study)
    print()
    for result in results:
        if result.crashed:
            print(f"Seed {result.seed} ({result.family}) crashed: {result.note}")
    limits = CRITERIA[study]
    failed_seeds = [result.seed for result in results if result.verified and result.z > limits.max_verified_z]
    fraction = np.mean([result.verified for result in results])
    median_z = compute_median_z(results)
    criteria = {
        f"none verified with z above {limits.max_verified_z} ({format_seeds(failed_seeds)})": not failed_seeds,
        f"at least {limits.min_verified_fraction:.0%} verified ({fraction:.1%})": fraction
        >= limits.min_verified_fraction,
    }
    if limits.min_median_z:
        criteria[f"median z above {limits.min_median_z} ({median_z:.2f})"] = median_z > limits.min_median_z
    if limits.forbids_blow_up:
        blow_up_seeds = [result.seed for result in results if result.reports_blow_up]
        criteria[f"no bounded solution said to blow up ({format_seeds(blow_up_seeds)})"] = not blow_up_seeds
    if limits.max_median_seconds:
        # A crash is not a fast solve.
        median_seconds = np.median([np.inf if result.crashed else result.seconds for result in results])
        description = f"median time under {limits.max_median_seconds} s ({median_seconds:.1f} s)"
        criteria[description] = median_seconds < limits.max_median_seconds
    return harness.print_criteria(criteria)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    study_help = "steady linear, steady nonlinear, time-dependent, engineering parts and sites, or textbook problems"
    parser.add_argument("--study", choices=FAMILIES, default="linear", help=study_help)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="the number of seeds: by default 240; parts 100; textbook 200")
    parser.add_argument("--seed", type=int, nargs="+", metavar="N", help="run these seeds instead of a range")
    parser.add_argument("--family", metavar="NAME", help="run only this family's seeds")
    parser.add_argument("--engine", metavar="NAME", help="force this engine")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="stop a problem after this much CPU time")
    parser.add_argument("--workers", type=int, default=2, help="processes, with one thread each")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="cache the problems and their references here")
    parser.add_argument("--verbose", action="store_true", help="print each problem's result as it finishes")
    options = parser.parse_args()
    if options.family not in (None, *FAMILIES[options.study]):
        parser.error(f"the {options.study} study's families are {', '.join(FAMILIES[options.study])}")
    seed_count = CRITERIA[options.study].default_seed_count if options.count is None else options.count
    seeds = options.seed or range(options.first, options.first + seed_count)
    seeds = [seed for seed in seeds if options.family in (None, get_family(seed, options.study))]
    if not seeds:
        parser.error("no problem is selected; raise --count")
    arguments = (options.cache, options.study, options.engine, options.timeout)
    results = harness.run_seeds(run_case, seeds, arguments, worker_count=options.workers, verbose=options.verbose)
    raise SystemExit(0 if print_report(results, options.study) else 1)


if __name__ == "__main__":
    main()
