"""The paper's natural kernel k = G Λ G', for a·u'' + b·u' + c·u = g on a line with constant coefficients.

G is the Green's function and Λ = max(1 − |x − x'|/length, 0)². So g is a Gaussian process with the kernel Λ,
conditioned on its values at the nodes, u = G g, and the boundary conditions hold exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from probpde.errors import InputError, SolveError, UndefinedError
from probpde.model.formulas.evaluation import Inputs
from probpde.model.formulas.forms import Form, bind_normals
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values, generate_halton_points, split_into_slices
from probpde.numerics.functionals import Functionals
from probpde.solvers.feature_detection import estimate_unresolved_fraction
from probpde.solvers.protocols import (
    NOT_UNIQUE,
    UNRESOLVED_FEATURE,
    AbstractField,
    AbstractSolver,
    Difference,
    FinerSolve,
)

_MAX_POINTS = 600
_INITIAL_POINTS = 16
_PROBE_COUNT = 300
# As a fraction of the range.
_DEFAULT_LENGTH = 0.4
_NUGGET = 1e-13
# For the covariance's double integral. With this many quadrature points per node it is within a few per cent.
_QUADRATURE_POINTS_PER_NODE = 6
_MIN_QUADRATURE_POINTS = 300
# A source with features that only fewer cells than this miss is left to the finer levels of the verification.
_MIN_FEATURE_CELLS = 64
# The sum of the homogeneous solutions' exponents over the range, above which their products overflow.
_MAX_EXPONENT = 600
# A homogeneous solution that satisfies both boundary conditions to this relative accuracy is a resonance.
_RESONANCE_TOLERANCE = 1e-9
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)


def validate_natural_kernel(pde_system: PdeSystem) -> None:
    """Raise `InputError` unless the system has a known Green's function and the settings suit the natural kernel."""
    if reason := _explain_unknown_greens_function(pde_system):
        raise InputError(f'solver.kernel: "natural" needs a known Green\'s function, and here {reason}; leave it out')
    settings = pde_system.solver_settings
    layout_points = pde_system.layout_points
    is_optimal = layout_points is None and settings.layout == "optimal"
    if settings.engine == "local" or settings.functionals == "weak" or is_optimal:
        raise InputError(
            'solver.kernel: "natural" cannot be used with the local engine, weak functionals or optimal points'
        )
    if max(settings.points or 0, 0 if layout_points is None else len(layout_points)) > _MAX_POINTS:
        raise InputError(f"solver.points: the natural kernel's limit is {_MAX_POINTS} points")


def _explain_unknown_greens_function(pde_system: PdeSystem) -> str | None:
    domain = pde_system.domain
    equation = pde_system.equations[0]
    if domain.periodic != (False,) or pde_system.conditions.at_points:
        return "it is not on a line with two ends"
    if len(pde_system.fields) > 1 or not pde_system.is_linear or equation.order != 2:
        return "it is not one linear equation of second order"
    if equation.jacobian_names & set(domain.coordinates) or pde_system.materials.level_sets:
        return "it has a varying coefficient, a jump or a point source"
    if any(len(condition.forms) > 1 for condition in pde_system.conditions.on_boundary):
        return "an end has two boundary conditions"
    is_second_order_condition = any(form.order > 1 for form in pde_system.forms[1:])
    if is_second_order_condition or any(observation.order > 1 for observation in pde_system.observations):
        return "a second derivative is observed or occurs in a boundary condition"
    return None


class NaturalSolver(AbstractSolver):
    def __init__(self, pde_system: PdeSystem, count: int, points: Floats | None = None) -> None:
        """The nodes are `points`, or else `count` uniform ones."""
        self.pde_system = pde_system
        self.start = pde_system.domain.lower[0]
        self.stop = pde_system.domain.upper[0]
        width = self.stop - self.start
        self.nodes = self.start + width * (np.arange(count) + 0.5) / count if points is None else np.unique(points)
        self.length = pde_system.solver_settings.length or _DEFAULT_LENGTH * width

    @classmethod
    def create_initial_solver(cls, pde_system: PdeSystem) -> NaturalSolver:
        if pde_system.layout_points is not None:
            return cls(pde_system, len(pde_system.layout_points), pde_system.layout_points)
        count = pde_system.solver_settings.points or _INITIAL_POINTS
        if pde_system.solver_settings.layout == "halton":
            domain = pde_system.domain
            return cls(pde_system, count, domain.lower + domain.widths * generate_halton_points(count, 1))
        return cls(pde_system, count)

    @property
    def points(self) -> Floats:
        return self.nodes[:, None]

    @property
    def description(self) -> dict[str, str]:
        return {"engine": "global", "kernel": "natural", "functionals": "points"}

    def solve(self, values: Values) -> NaturalField:
        equation = self.pde_system.equations[0]
        source = -equation.evaluate_with_jacobian(self.points, values)[1]
        if not np.isfinite(source).all():
            location = self.pde_system.domain.format_point(self.points[np.isfinite(source).argmin()])
            raise UndefinedError(f"the equation has no finite value at {location}")
        offset = 0.0
        # Where u itself is in the equation, an offset of u adds a constant to g, so that constant is fitted.
        if any(not any(term.orders) for term in equation.terms):
            offset = float(np.average(source, weights=self._solve_gram(np.ones(len(source)))))
        weights = self._solve_gram(source - offset)
        amplitude = float((source - offset) @ weights) / len(weights)
        return NaturalField(self, _GreensFunction.from_system(self.pde_system, values), offset, weights, amplitude)

    def run_finer_solve(self, values: Values) -> FinerSolve:
        finer = self._doubled_solver
        cells = self.pde_system.domain.build_cells(max(len(finer.nodes), _MIN_FEATURE_CELLS))
        is_unresolved = estimate_unresolved_fraction(self.pde_system, cells, values).any()
        correction = Difference(finer.solve(values).evaluate_mean, self.solve(values).evaluate_mean)
        return FinerSolve(correction, UNRESOLVED_FEATURE if is_unresolved else None, sd_floor_fraction=0.7)

    def sample_probe_points(self) -> tuple[Floats, Floats]:
        points = self.start + (self.stop - self.start) * generate_halton_points(_PROBE_COUNT, 1)
        return points, np.full(_PROBE_COUNT, 1 / _PROBE_COUNT)

    def create_coarser_solver(self) -> NaturalSolver:
        return NaturalSolver(self.pde_system, max(1, len(self.nodes) // 2))

    def create_finer_solver(self, values: Values) -> NaturalSolver | None:
        max_points = _MAX_POINTS
        if not self.pde_system.has_fixed_points:
            max_points = min(self.pde_system.solver_settings.max_points or _MAX_POINTS, _MAX_POINTS)
        return self._doubled_solver if 2 * len(self.nodes) <= max_points else None

    def evaluate_source_kernel(self, left: Floats, right: Floats) -> Floats:
        """Return Λ, with shape (len(left), len(right))."""
        return np.maximum(1 - np.abs(left[:, None] - right) / self.length, 0) ** 2

    @cached_property
    def source_covariance(self) -> tuple[Floats, Floats]:
        """The centres of uniform cells, and the posterior covariance of g's integrals over them, at unit amplitude."""
        cell_count = max(_MIN_QUADRATURE_POINTS, _QUADRATURE_POINTS_PER_NODE * len(self.nodes))
        edges, spacing = np.linspace(self.start, self.stop, cell_count + 1, retstep=True)
        centres = edges[:-1] + spacing / 2
        cross_covariance = self.evaluate_source_kernel(self.nodes, centres)
        explained = scipy.linalg.solve_triangular(self._cholesky_factor, cross_covariance, lower=True)
        return centres, (self.evaluate_source_kernel(centres, centres) - explained.T @ explained) * spacing**2

    @cached_property
    def _doubled_solver(self) -> NaturalSolver:
        return NaturalSolver(self.pde_system, max(2 * len(self.nodes), 4))

    @cached_property
    def _cholesky_factor(self) -> Floats:
        gram = self.evaluate_source_kernel(self.nodes, self.nodes)
        return np.linalg.cholesky(gram + _NUGGET * np.eye(len(self.nodes)))

    def _solve_gram(self, rhs: Floats) -> Floats:
        return scipy.linalg.cho_solve((self._cholesky_factor, True), rhs)


@dataclass(frozen=True)
class _HomogeneousSolution:
    """A solution with g = 0, given by its value and derivative at `origin`."""

    rates: NDArray[Any]
    """The two roots of the characteristic polynomial."""
    origin: float
    value: float
    derivative: float
    has_close_rates: bool
    """Whether a sum of two exponentials would lose accuracy by cancellation."""

    def __call__(self, x: Floats, order: int = 0) -> Floats:
        """Return the solution, or with `order` 1 its derivative, which solves the same equation."""
        first, second = self.rates
        distance = x - self.origin
        value = self.value
        derivative = self.derivative
        if order:
            value = self.derivative
            derivative = (first + second) * self.derivative - first * second * self.value
        if self.has_close_rates:
            mean_rate = (first + second) / 2
            half_difference = (first - second) / 2 + 0j
            even_part = value * np.cosh(half_difference * distance)
            odd_part = (derivative - mean_rate * value) * distance * np.sinc(1j * half_difference * distance / np.pi)
            return np.real(np.exp(mean_rate * distance) * (even_part + odd_part))
        first_part = (derivative - second * value) * np.exp(first * distance)
        second_part = (derivative - first * value) * np.exp(second * distance)
        return np.real((first_part - second_part) / (first - second))


@dataclass(frozen=True)
class _BoundaryCondition:
    """value_weight·u + derivative_weight·u' + constant = 0 at `x`."""

    x: float
    value_weight: float
    derivative_weight: float
    constant: float


@dataclass(frozen=True)
class _GreensFunction:
    """G(x, s) = left(min(x, s)) · right(max(x, s)) · weight(s).

    `left` and `right` each satisfy the homogeneous boundary condition at their own end.
    """

    left: _HomogeneousSolution
    right: _HomogeneousSolution
    leading_coefficient: float
    lift: tuple[float, float]
    """The multiples of `left` and `right` that satisfy the inhomogeneous boundary conditions."""

    @classmethod
    def from_system(cls, pde_system: PdeSystem, values: Values) -> _GreensFunction:
        domain = pde_system.domain
        width = domain.widths[0]
        c, b, a = _evaluate_coefficients(pde_system.equations[0], domain.lower, values)[0]
        if not (a and np.isfinite([a, b, c]).all()):
            raise SolveError("the equation's coefficients are zero or not finite")
        rates = np.roots([a, b, c])
        if np.abs(rates).sum() * width > _MAX_EXPONENT:
            raise SolveError("the Green's function is too steep to compute; leave `kernel` out")
        has_close_rates = abs(rates[0] - rates[1]) * width < 1
        left_end, right_end = _evaluate_boundary_conditions(pde_system, values)
        left, right = (
            _HomogeneousSolution(rates, end.x, -end.derivative_weight, end.value_weight, has_close_rates)
            for end in (left_end, right_end)
        )
        lift = _compute_lift(left, right_end, pde_system), _compute_lift(right, left_end, pde_system)
        return cls(left, right, a, lift)

    def compute_weight(self, s: Floats) -> Floats:
        """Return 1/(a·Wronskian) at `s`, by Abel's identity."""
        start = np.array(self.left.origin)
        wronskian = self.left(start) * self.right(start, 1) - self.left(start, 1) * self.right(start)
        return np.exp(-self.left.rates.sum().real * (s - start)) / (self.leading_coefficient * wronskian)

    def apply_functionals(self, functionals: Functionals) -> tuple[Floats, Floats]:
        """Return the pointwise `functionals` of `left` and of `right`."""
        x = functionals.points[:, 0]
        left_values = np.zeros(len(x))
        right_values = np.zeros(len(x))
        for term, weights in zip(functionals.terms, functionals.weights.T, strict=True):
            left_values += weights * self.left(x, term.orders[0])
            right_values += weights * self.right(x, term.orders[0])
        return left_values, right_values


def _evaluate_boundary_conditions(pde_system: PdeSystem, values: Values) -> list[_BoundaryCondition]:
    """Return the condition at the lower end, then that at the upper end."""
    boundary = pde_system.conditions.boundary_samples
    condition_indices = pde_system.conditions.find_condition_indices(boundary)
    conditions = []
    for index in np.argsort(boundary.points[:, 0]):
        point = boundary.points[index]
        form = pde_system.conditions.on_boundary[condition_indices[index]].forms[0]
        inputs = {**values, **bind_normals(pde_system.domain.coordinates, boundary.normals[index])}
        weights, constant = _evaluate_coefficients(form, point, inputs)
        if not np.isfinite(np.r_[weights, constant]).all():
            raise UndefinedError(
                f"the boundary condition has no finite value at {pde_system.domain.format_point(point)}"
            )
        conditions.append(_BoundaryCondition(float(point[0]), weights[0], weights[1], constant))
    return conditions


def _compute_lift(solution: _HomogeneousSolution, condition: _BoundaryCondition, pde_system: PdeSystem) -> float:
    """Return the multiple of `solution` that satisfies `condition`, which is at the end opposite its origin."""
    domain = pde_system.domain
    x = np.array(condition.x)
    response = condition.value_weight * solution(x) + condition.derivative_weight * solution(x, 1)
    condition_size = abs(condition.value_weight) + abs(condition.derivative_weight) / domain.widths[0]
    size = np.abs(solution(domain.build_grid_coordinates(9)[0])).max() * condition_size
    if abs(response) <= _RESONANCE_TOLERANCE * size:
        raise SolveError(NOT_UNIQUE)
    return float(-condition.constant / response)


def _evaluate_coefficients(form: Form, point: Floats, inputs: Inputs) -> tuple[Floats, float]:
    """Return the coefficients of u, u' and u'', and the constant term."""
    rows, constant = form.evaluate_with_jacobian(point[None], inputs)
    orders = [term.orders[0] for term in rows.terms]
    return np.bincount(orders, rows.weights[0], 3).astype(float), float(constant[0])


class NaturalField(AbstractField):
    """The posterior of u = G g, where the mean of g is `offset` plus the kernel at the nodes times `weights`."""

    def __init__(
        self, solver: NaturalSolver, green: _GreensFunction, offset: float, weights: Floats, amplitude: float
    ) -> None:
        self._solver = solver
        self._green = green
        self._offset = offset
        self._weights = weights
        self._amplitude = amplitude

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        green = self._green
        x = np.clip(functionals.points[:, 0], self._solver.start, self._solver.stop)
        edges = self._build_panel_edges(x)
        half_widths = np.diff(edges)[:, None] / 2
        s = edges[:-1, None] + half_widths * (1 + _GAUSS_POINTS)
        loads = self._evaluate_source(s) * green.compute_weight(s) * half_widths * _GAUSS_WEIGHTS
        left_panels = (green.left(s) * loads).sum(axis=1)
        right_panels = (green.right(s) * loads).sum(axis=1)
        edge_indices = np.searchsorted(edges, x)
        integrals_below = np.r_[0, np.cumsum(left_panels)][edge_indices]
        integrals_above = np.r_[np.cumsum(right_panels[::-1])[::-1], 0][edge_indices]
        left, right = green.apply_functionals(functionals)
        return functionals.apply_sums(
            left * (integrals_above + green.lift[0]) + right * (integrals_below + green.lift[1])
        )

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        source_covariance = self._solver.source_covariance[1]
        variances = []
        for chunk in split_into_slices(len(functionals), 1000):
            influence = self._compute_influence(functionals[chunk])
            variances.append(((influence @ source_covariance) * influence).sum(axis=1))
        return self._amplitude * np.maximum(np.concatenate(variances), 0)

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        cross_covariance = self._solver.source_covariance[1] @ self._compute_influence(right).T
        return self._amplitude * self._compute_influence(left) @ cross_covariance

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        return 1e-13 * np.abs(self.evaluate_mean(functionals))

    def _build_panel_edges(self, x: Floats) -> Floats:
        """The source's mean is quadratic between kinks, so Gauss quadrature on panels between them is nearly exact."""
        solver = self._solver
        kinks = (solver.nodes + solver.length * np.array([[-1], [0], [1]])).ravel()
        uniform_count = 64 + int(np.abs(self._green.left.rates).max() * (solver.stop - solver.start))
        uniform_edges = np.linspace(solver.start, solver.stop, uniform_count)
        return np.unique(np.r_[uniform_edges, np.clip(kinks, solver.start, solver.stop), x])

    def _evaluate_source(self, s: Floats) -> Floats:
        solver = self._solver
        chunks = np.array_split(s.ravel(), 1 + s.size // 2000)
        parts = [solver.evaluate_source_kernel(chunk, solver.nodes) @ self._weights for chunk in chunks]
        return (self._offset + np.concatenate(parts)).reshape(s.shape)

    def _compute_influence(self, functionals: Functionals) -> Floats:
        """Return the functionals of G(·, s) at the centres s of the source's cells, with shape (functionals, cells)."""
        green = self._green
        s = self._solver.source_covariance[0]
        left, right = green.apply_functionals(functionals)
        products = np.where(s < functionals.points, right[:, None] * green.left(s), left[:, None] * green.right(s))
        return functionals.apply_sums(products * green.compute_weight(s))
