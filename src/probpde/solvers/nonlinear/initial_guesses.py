"""Starting states for Newton's method: guesses from the formulas, and displacements of a solution along its modes."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import sympy

from probpde.errors import SolveError
from probpde.model.formulas.analytic_fields import AnalyticFields
from probpde.model.formulas.elementary import sin
from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.forms import Form, bind_normals
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, generate_halton_points
from probpde.numerics.bisection import bisect_segments
from probpde.numerics.functionals import Mean, Term
from probpde.solvers.discrete_equations import AbstractLinearisation
from probpde.solvers.nonlinear.newton import StateMetric
from probpde.solvers.scaling import VariableScales

# The constants that are scanned for sign changes of a form, and how many roots are kept, the smallest first.
_MAGNITUDES = np.geomspace(1e-30, 1e30, 721)
_SCANNED_VALUES = np.r_[-_MAGNITUDES[::-1], 0, _MAGNITUDES]
_MAX_ROOTS = 4
_SAMPLES_PER_CONDITION = 4

# A state whose sd is below this fraction of the guesses' size is nearly constant, and has no scale of its own.
_MAX_CONSTANT_FRACTION = 1e-3
_KRYLOV_STEPS = 12
# The range of relative amplitudes that is scanned along each mode. The first bracket starts at the minimum.
_MIN_AMPLITUDE = 1e-3
_INITIAL_AMPLITUDE = 0.02
_MAX_AMPLITUDE = 1e12
# The scan stops where the step ratio exceeds this, or where it has levelled off beyond this amplitude.
_MAX_STEP_RATIO = 300
_MIN_ASYMPTOTIC_AMPLITUDE = 300
_FIXED_AMPLITUDES = 0.6, 1.8

type _RootLists = list[list[float]]
"""For one variable: the constants that satisfy a form, for each form and point that has any."""


def build_initial_guesses(pde_system: PdeSystem, values: Values) -> list[Mean]:
    """Return the user's guess, then constants that the conditions and the equations suggest, each plus a few shapes.

    Taking the constants from the formulas makes the search independent of units.
    """
    constant_sets, amplitudes = _suggest_constants(pde_system, values)
    domain = pde_system.domain
    centred = [(sympy.Symbol(name) - (low + high) / 2) / (high - low) for name, (low, high) in domain.ranges.items()]
    shapes = [sympy.S.Zero, sum(centred) / domain.dimension]
    if pde_system.scalars:
        # A scalar that multiplies a derivative, or an eigenvalue, has no effect on a field that is constant or linear.
        shapes.insert(0, sympy.Mul(*(sin(np.pi * coordinate + np.pi / 2) for coordinate in centred)))
    field_count = len(pde_system.fields)
    guesses = [
        {
            variable: sympy.Float(constant) + (variable < field_count) * amplitudes[variable] * shape
            for variable, constant in enumerate(constants)
        }
        for constants in constant_sets
        for shape in shapes
    ]
    if pde_system.initial_guess:
        guesses.insert(0, guesses[0] | pde_system.initial_guess.expressions)
    return [AnalyticFields(guess, domain.coordinates).bind_values(values) for guess in guesses]


def _suggest_constants(pde_system: PdeSystem, values: Values) -> tuple[list[tuple[float, ...]], list[float]]:
    """Return distinct tuples of one constant for each variable, the likeliest first, and each variable's amplitude."""
    candidates = []
    amplitudes = []
    for condition_roots, equation_roots in zip(*_collect_constant_roots(pde_system, values), strict=True):
        # Of a condition's several roots, such as ±T for radiation, the largest is the likeliest to be meant.
        boundary_values = [max(roots) for roots in condition_roots] or [0.0]
        default = float(np.mean(boundary_values))
        all_roots = sorted({root for roots in condition_roots + equation_roots for root in roots}, reverse=True)
        size = max(map(abs, all_roots), default=0.0) or 1.0
        ranked = [all_roots[min(rank, len(all_roots) - 1)] if all_roots else default for rank in (0, -1, 1, 2)]
        candidates.append([default, *ranked, size, -size])
        amplitudes.append(float(np.ptp(boundary_values)) or 0.2 * size)
    return list(dict.fromkeys(zip(*candidates, strict=True))), amplitudes


def _collect_constant_roots(pde_system: PdeSystem, values: Values) -> tuple[list[_RootLists], list[_RootLists]]:
    """Return, for each variable, the constants that satisfy the conditions at a few points; and the equations."""
    domain = pde_system.domain
    boundary = pde_system.conditions.boundary_samples
    condition_indices = pde_system.conditions.find_condition_indices(boundary)
    condition_roots: list[_RootLists] = [[] for _ in pde_system.variables]
    equation_roots: list[_RootLists] = [[] for _ in pde_system.variables]
    for index, condition in enumerate(pde_system.conditions.on_boundary):
        samples = np.flatnonzero(condition_indices == index)
        if not len(samples):
            continue
        samples = samples[np.linspace(0, len(samples) - 1, _SAMPLES_PER_CONDITION).astype(int)]
        for form, sample in itertools.product(condition.forms, samples):
            inputs = {**values, **bind_normals(domain.coordinates, boundary.normals[sample])}
            _append_roots(condition_roots, form, boundary.points[sample], inputs)
    for condition in pde_system.conditions.at_points:
        for form in condition.forms:
            _append_roots(condition_roots, form, condition.point, values)
    interior_point = domain.lower + domain.widths * generate_halton_points(5, domain.dimension)[-1]
    for form in pde_system.equations:
        _append_roots(equation_roots, form, interior_point, values)
    return condition_roots, equation_roots


def _append_roots(roots_by_variable: list[_RootLists], form: Form, point: Floats, inputs: Inputs) -> None:
    for term in form.terms:
        if not any(term.orders) and (roots := _find_constant_roots(form, term, point, inputs)):
            roots_by_variable[term.field].append(roots)


def _find_constant_roots(form: Form, term: Term, point: Floats, inputs: Inputs) -> list[float]:
    """Return the values of `term` at which `form` changes sign at `point`, with every other term at zero."""

    def compute_signs(constants: Floats) -> Floats:
        term_values = [constants if other == term else 0.0 for other in form.terms]
        return np.sign(form.evaluate_with_jacobian(np.tile(point, (len(constants), 1)), inputs, term_values)[1])

    signs = compute_signs(_SCANNED_VALUES)
    crossings = np.flatnonzero(signs[:-1] * signs[1:] < 0)
    crossings = crossings[np.argsort(np.abs(_SCANNED_VALUES[crossings]))[:_MAX_ROOTS]]
    bracketed_roots, _ = bisect_segments(
        lambda midpoints: compute_signs(midpoints) == signs[crossings],
        _SCANNED_VALUES[crossings],
        _SCANNED_VALUES[crossings + 1],
        50 if len(crossings) else 0,
    )
    is_isolated_zero = (signs[1:-1] == 0) & (signs[:-2] != 0) & (signs[2:] != 0)
    exact_roots = _SCANNED_VALUES[1:-1][is_isolated_zero]
    return [float(f"{root:.12g}") for root in (*bracketed_roots, *exact_roots)]


def iterate_modal_starts(
    linearisation: AbstractLinearisation,
    variable_scales: VariableScales,
    guess_size: float,
    mode_count: int,
    *,
    add_fixed_steps: bool,
) -> Iterator[Floats]:
    """Yield states along the linearisation's softest modes at which the residual in that mode is zero again.

    Each solves a one-mode approximation. If the problem is monotone there are none.

    Args:
        linearisation: The equations, linearised at a solution or a guess.
        variable_scales: The characteristic sizes of the variables.
        guess_size: A magnitude of the first field, which sets the scale if the state is nearly constant.
        mode_count: How many modes to scan, each in both directions.
        add_fixed_steps: Whether to add a short and a long step along each mode, for solutions that one mode cannot
            approximate.
    """
    equations = linearisation.equations
    states = linearisation.state, linearisation.target.state
    metric = StateMetric.from_states(equations, variable_scales, *states)
    if metric.scales[0] < _MAX_CONSTANT_FRACTION * guess_size:
        min_scales = 0.01 * guess_size * variable_scales.sizes
        guess_metric = StateMetric.from_states(equations, variable_scales, *states, min_scales=min_scales)
        modes = _compute_softest_modes(linearisation, guess_metric, mode_count)
        yield from _scan_modes(linearisation, guess_metric, modes, add_fixed_steps=add_fixed_steps)
        # If the formulas suggest no constant, `guess_size` is 1 in whatever units. When the first displacement is
        # already beyond the range of the scan, the state was not nearly constant, but only small in those units.
        ratios = (_compute_step_ratio(linearisation, guess_metric, mode, _INITIAL_AMPLITUDE) for mode in modes[:2])
        if all(abs(ratio) <= _MAX_STEP_RATIO for ratio in ratios):
            return
    modes = _compute_softest_modes(linearisation, metric, mode_count)
    yield from _scan_modes(linearisation, metric, modes, add_fixed_steps=add_fixed_steps)


def _scan_modes(
    linearisation: AbstractLinearisation, metric: StateMetric, modes: list[Floats], *, add_fixed_steps: bool
) -> Iterator[Floats]:
    state = linearisation.state
    is_solution = metric(linearisation.target.state - state) < 1e-4
    for mode in modes:
        for amplitude in _find_mode_amplitudes(linearisation, metric, mode, is_solution=is_solution):
            yield state + amplitude * mode
    if add_fixed_steps:
        yield from (state + amplitude * mode for amplitude in _FIXED_AMPLITUDES for mode in modes)


def _compute_step_ratio(
    linearisation: AbstractLinearisation, metric: StateMetric, mode: Floats, amplitude: float
) -> float:
    """Return the chord step from the displaced state, along the displacement and relative to it.

    It is −1 while the equations are linear about a solution, and NaN where they are undefined.
    """
    state = linearisation.state
    displacement = amplitude * mode
    try:
        step = linearisation.take_chord_step(state + displacement).state - state - displacement
    except SolveError:
        return np.nan
    return metric.compute_inner_product(displacement, step) / metric(displacement) ** 2


def _find_mode_amplitudes(
    linearisation: AbstractLinearisation, metric: StateMetric, mode: Floats, *, is_solution: bool
) -> Iterator[float]:
    """Yield the amplitudes at which the step ratio changes sign, by a geometric scan and geometric bisection."""
    compute_ratio = partial(_compute_step_ratio, linearisation, metric, mode)
    last_amplitude = _MIN_AMPLITUDE
    last_ratio = -1.0 if is_solution else np.nan
    amplitude = _INITIAL_AMPLITUDE
    while amplitude < _MAX_AMPLITUDE:
        ratio = compute_ratio(amplitude)
        if np.isnan(ratio):
            return
        if ratio * last_ratio < 0:
            low, high = last_amplitude, amplitude
            for _ in range(5):
                middle = np.sqrt(low * high)
                if compute_ratio(middle) * last_ratio > 0:
                    low = middle
                else:
                    high = middle
            yield np.sqrt(low * high)
        nonlinearity = abs(ratio + 1)
        has_levelled_off = amplitude > _MIN_ASYMPTOTIC_AMPLITUDE and abs(ratio - last_ratio) < 1e-3 < nonlinearity
        if abs(ratio) > _MAX_STEP_RATIO or has_levelled_off:
            return
        last_amplitude = amplitude
        last_ratio = ratio
        amplitude *= 4 if nonlinearity < 0.02 else 1.8


def _compute_softest_modes(linearisation: AbstractLinearisation, metric: StateMetric, mode_count: int) -> list[Floats]:
    """Return the Jacobian's approximate eigenvectors with the smallest eigenvalues, as unit states of both signs.

    This is Arnoldi's method on the inverse Jacobian, from a source with no symmetry. The modes only give directions, so
    a fixed number of steps is enough, and their states are combinations of the responses already computed.
    """
    domain = linearisation.equations.pde_system.domain
    points, fields, apply_source = linearisation.build_source_response(metric.scales)
    unit_points = (points - domain.lower) / domain.widths
    wave_vector = np.sqrt(np.arange(2, domain.dimension + 2))
    vector = np.exp(2 * np.sin(6 * unit_points @ wave_vector + fields))
    basis = []
    images = []
    responses = []
    for _ in range(_KRYLOV_STEPS):
        basis.append(vector / np.linalg.norm(vector))
        response, field_values = apply_source(basis[-1])
        responses.append(response)
        images.append(field_values / metric.scales[fields])
        vector = images[-1]
        for _ in range(2):
            vector = vector - np.transpose(basis) @ (np.array(basis) @ vector)
        if np.linalg.norm(vector) < 1e-9 * np.linalg.norm(images[-1]):
            break
    eigenvalues, eigenvectors = np.linalg.eig(np.array(basis) @ np.transpose(images))
    order = [index for index in np.argsort(-np.abs(eigenvalues)) if eigenvalues[index].imag >= 0]
    modes = [np.tensordot(eigenvectors[:, index].real, responses, axes=1) for index in order[:mode_count]]
    return [sign * (mode / metric(mode)) for mode in modes if metric(mode) > 0 for sign in (1, -1)]
