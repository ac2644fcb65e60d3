"""Evaluation of a formula of the solution, including its nonlocal terms: values at other points, and integrals."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import scipy.sparse
from sympy import Expr, Symbol

from probpde.errors import InputError, SolveError, create_unsupported_error
from probpde.model.formulas.evaluation import Formula, Inputs
from probpde.model.formulas.expressions import TIME, DerivativeSymbols, NonlocalTerm, RandomFieldValue, get_normal_name
from probpde.model.formulas.forms import Form, bind_coordinates, bind_normals
from probpde.model.geometry.domain import Domain
from probpde.model.pde import quadrature_rules
from probpde.model.pde.boundary_conditions import Conditions
from probpde.model.pde.integration_regions import build_boundary_selector
from probpde.model.pde.time_dependence import TimeDependence
from probpde.model.pde.time_events import BreakpointFinder
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.functionals import Functionals

type ApplyFunctionals = Callable[[Functionals], Floats]
"""Returns the value of each functional for one solution."""

# These bound the number of quadrature points, which is a product over rows, panels and levels of nesting.
_MAX_PANEL_COUNT = 1_000_000
_MAX_NESTED_POINT_COUNT = 300_000


class InvalidPointError(SolveError):
    """The evaluation point of `row` is outside the domain, or needs a normal where there is none."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class Quantity:
    """A formula of the solution, the coordinates and other inputs.

    Attributes:
        form: The formula, in which each nonlocal term is a symbol.
        names: All the names that it depends on, including coordinates.
        location_names: The names in the evaluation points and integration limits of its nonlocal terms.
        order: The highest order of a derivative of the solution.
        depends_on_solution: Whether a field or a scalar of the solution occurs in it, at any depth.
        needs_solver: False for an explicit formula of the parameters.
        has_integrals: Whether its value depends on the quadrature level.
    """

    def __init__(self, expression: Expr, derivative_symbols: DerivativeSymbols, domain: Domain) -> None:
        self.form = Form(expression, derivative_symbols)
        self._domain = domain
        self._has_functions = expression.has(RandomFieldValue)
        nonlocal_terms = derivative_symbols.find_nonlocal_terms(expression)
        self._evaluators = {
            symbol.name: _NonlocalEvaluator(term, derivative_symbols, domain) for symbol, term in nonlocal_terms.items()
        }
        self._nonlocal_gradient = Formula(*(expression.diff(symbol) for symbol in nonlocal_terms))
        self._time: TimeDependence | None = None
        self._has_jump_at_start = False

        names = set(self.form.formula.names)
        for term in self.form.terms:
            if not derivative_symbols.is_scalar(term):
                names.update(domain.coordinates)
            elif TIME in domain.coordinates:
                names.add(TIME)
        evaluators = self._evaluators.values()
        operands = [evaluator.operand for evaluator in evaluators]
        self.names: frozenset[str] = frozenset(names).union(*(evaluator.names for evaluator in evaluators))
        self.location_names: frozenset[str] = frozenset().union(*(evaluator.location_names for evaluator in evaluators))
        self.order: int = max([self.form.order, *(operand.order for operand in operands)])
        self.depends_on_solution: bool = bool(self.form.terms) or any(
            operand.depends_on_solution for operand in operands
        )
        self.needs_solver = bool(self.form.terms or self._evaluators or self._has_functions)
        self.has_integrals: bool = any(evaluator.has_integrals for evaluator in evaluators)

    def list_region_integrals(self) -> list[tuple[Conditions | None, Form]]:
        """Return the boundary selector, or None for the whole domain, and the integrand of each such integral."""
        integrals = []
        for evaluator in self._evaluators.values():
            integrals += evaluator.list_region_integrals()
        return integrals

    def register_breakpoints(self, parameters: Collection[str], time: TimeDependence | None) -> None:
        """Make each line integral end its panels at the jumps and pulses of its weight and of the forcing."""
        if time and TIME in self.names:
            self._time = time
            self._has_jump_at_start = time.has_jump_at_start(self.form.expression)
        for evaluator in self._evaluators.values():
            evaluator.register_breakpoints(parameters, time)

    def resolve_points(self, points: Floats, inputs: Inputs) -> Floats:
        """Return `points` with periodic coordinates wrapped, and with a time at a jump moved to just before it."""
        points = self._domain.wrap_points(points)
        if self._time is None:
            return points
        # The solution needs no offset, and is faster to evaluate at the exact ends of its time steps.
        offset = self._time.resolution if TIME in self.form.formula.names else 0.0
        return self._time.move_before_jumps(points, inputs, offset, include_start=self._has_jump_at_start)

    def evaluate(
        self, points: Floats, inputs: Inputs, apply_functionals: ApplyFunctionals, quadrature_level: int
    ) -> tuple[Floats, Functionals]:
        """Evaluate the quantity for one solution, and linearise it about that solution.

        Args:
            points: The evaluation points, of shape (rows, dimension).
            inputs: The other names, each a scalar or an array of shape (rows,).
            apply_functionals: Evaluates the solution.
            quadrature_level: The refinement level of any integrals, from 0.

        Returns:
            The values, of shape (rows,), and for each row the derivative with respect to the solution.

        Raises:
            InvalidPointError: If a point is outside the domain, or a normal is needed where there is none.
        """
        form = self.form
        points = self.resolve_points(points, inputs)
        if form.terms or self._has_functions:
            self._validate_containment(points)
        if form.uses_normal:
            inputs = self._add_normals(points, inputs)
        if form.is_linear and not self._evaluators:
            functionals, offset = form.evaluate_with_jacobian(points, inputs)
            return offset + apply_functionals(functionals), functionals

        nonlocal_values = {}
        derivatives = []
        for name, evaluator in self._evaluators.items():
            nonlocal_values[name], derivative = evaluator.evaluate(points, inputs, apply_functionals, quadrature_level)
            derivatives.append(derivative)
        term_values = [apply_functionals(Functionals.from_term(term, points)) for term in form.terms]
        inputs = {**inputs, **nonlocal_values}
        local_derivative, result = form.evaluate_with_jacobian(points, inputs, term_values)
        if not self._evaluators:
            return result, local_derivative

        # The chain rule: each nonlocal term's derivative is weighted by the formula's gradient in that term.
        named_terms = dict(zip(form.term_names, term_values, strict=True))
        all_inputs = {**inputs, **bind_coordinates(self._domain.coordinates, points), **named_terms}
        weights = list(self._nonlocal_gradient.evaluate_columns(all_inputs, (len(points),)).T)
        if form.terms:
            weights.append(np.ones(len(points)))
            derivatives.append(local_derivative)
        weight_matrix = scipy.sparse.hstack(list(map(scipy.sparse.diags_array, weights)))
        return result, Functionals.from_blocks(derivatives).combine_rows(weight_matrix)

    def _validate_containment(self, points: Floats) -> None:
        is_outside = ~self._domain.contains(points)
        if is_outside.any():
            row = int(is_outside.argmax())
            raise InvalidPointError(row, self._domain.describe_outside_point(points[row]))

    def _add_normals(self, points: Floats, inputs: Inputs) -> Inputs:
        """Return `inputs` with the normals at `points`, unless an enclosing boundary integral has supplied them."""
        domain = self._domain
        available_names = {*inputs, *domain.coordinates, *self.form.term_names, *self._evaluators}
        if self.form.formula.names <= available_names:
            return inputs
        normals = domain.compute_normals(points)
        is_undefined = np.isnan(normals[:, 0])
        if is_undefined.any():
            row = int(is_undefined.argmax())
            raise InvalidPointError(
                row, f"there is no normal at {domain.format_point(points[row])}, off the boundary or on an edge"
            )
        return {**inputs, **bind_normals(domain.coordinates, normals)}


class _Quadrature(NamedTuple):
    points: Floats
    weights: Floats
    normals: Inputs
    """The components of the normal by name, on a boundary; otherwise empty."""


class _NonlocalEvaluator:
    """Evaluates one nonlocal term as a weighted sum of its `operand` over quadrature points.

    The kind "at" is the value at another point, and "along" is a line integral. "over" and "where" are integrals over
    space or its boundary.
    """

    def __init__(self, term: NonlocalTerm, derivative_symbols: DerivativeSymbols, domain: Domain) -> None:
        self.operand = Quantity(term.operand, derivative_symbols, domain)
        self._kind = term.kind
        self._domain = domain
        self._region = None
        # `_axes` are the coordinates that the term replaces, and `_locations` their values or integration limits.
        if self._kind == "at":
            self._axes = list(term.details[::2])
            self._locations = Formula(*term.details[1::2])
        elif self._kind == "along":
            self._axes = list(term.details[:1])
            self._locations = Formula(*term.details[1:])
        else:
            self._axes = domain.space_axes
            self._locations = Formula()
            self._region = build_boundary_selector(self._kind, term.details[0], domain.space)
        bound_names = {domain.coordinates[axis] for axis in self._axes}
        self.names = self._locations.names | (self.operand.names - bound_names)
        self.location_names = self._locations.names | self.operand.location_names
        self.has_integrals = self._kind != "at" or self.operand.has_integrals

        # By quadrature level, of which there are few. They are pickled, so that workers need not rebuild them.
        self._region_rules: dict[int, _Quadrature] = {}
        if self._region and not len(self._get_region_rule(0).points):
            raise InputError(f"integral(): there is no boundary in the part that `over` names ({domain})")
        self._schedules: list[BreakpointFinder] = []
        # Set for the time integral of a derivative, whose integrand may be singular after each jump.
        self._singular_time: TimeDependence | None = None

    def list_region_integrals(self) -> list[tuple[Conditions | None, Form]]:
        own_integrals = [(self._region, self.operand.form)] if self._kind in ("over", "where") else []
        return own_integrals + self.operand.list_region_integrals()

    def register_breakpoints(self, parameters: Collection[str], time: TimeDependence | None) -> None:
        self.operand.register_breakpoints(parameters, time)
        if self._kind != "along":
            return
        # A schedule finds breakpoints in time, so the integration variable swaps names with time.
        variable = self._domain.coordinates[self._axes[0]]
        swap = {variable: TIME, TIME: variable}
        weight = self.operand.form.expression.xreplace({Symbol(old): Symbol(new) for old, new in swap.items()})
        ranges = {swap.get(name, name): limits for name, limits in self._domain.ranges.items()}
        self._schedules = [BreakpointFinder([weight], [], parameters, ranges)]
        if time and variable == TIME:
            if time.impulse_names and self.operand.order:
                raise create_unsupported_error(
                    "the integral in time of a flux or a rate, with an impulse; use a short pulse"
                )
            self._schedules.append(time.breakpoint_finder)
            self._singular_time = time if self.operand.order else None

    def evaluate(
        self, points: Floats, inputs: Inputs, apply_functionals: ApplyFunctionals, quadrature_level: int
    ) -> tuple[Floats, Functionals]:
        """Return the term's values and derivatives, as `Quantity.evaluate` does."""
        edges = np.concatenate([[], *(schedule(inputs).edges for schedule in self._schedules)])
        breakpoints = np.unique(edges)[1:-1]
        # Rows with identical integrals share one evaluation.
        distinct_rows, distinct_indices = self._find_distinct_rows(points, inputs)
        inputs = {
            name: value[distinct_rows] if np.ndim(value) else value
            for name, value in inputs.items()
            if name in self.names or not np.ndim(value)
        }
        rule = self._build_rule(points[distinct_rows], inputs, quadrature_level, breakpoints)
        points_per_row = len(rule.points) // len(distinct_rows)
        inputs = {name: np.repeat(value, points_per_row) if np.ndim(value) else value for name, value in inputs.items()}
        try:
            operand_values, functionals = self.operand.evaluate(
                rule.points, {**inputs, **rule.normals}, apply_functionals, quadrature_level
            )
        except InvalidPointError as error:
            raise InvalidPointError(int(distinct_rows[error.row // points_per_row]), str(error)) from None
        row_starts: Indices = points_per_row * np.arange(len(distinct_rows) + 1)
        distinct_weights = scipy.sparse.csr_array((rule.weights, np.arange(len(rule.points)), row_starts))
        weight_matrix = distinct_weights[distinct_indices]
        return weight_matrix @ operand_values, functionals.combine_rows(weight_matrix)

    def _find_distinct_rows(self, points: Floats, inputs: Inputs) -> tuple[Indices, Indices]:
        """Return one row for each distinct value of the term's arguments, and each row's index among those."""
        varying_inputs = [inputs[name] for name in self.names if np.ndim(inputs.get(name, 0))]
        free_axes = [axis for axis, name in enumerate(self._domain.coordinates) if name in self.names]
        keys = np.column_stack([np.zeros(len(points)), points[:, free_axes], *varying_inputs])
        _, distinct_rows, distinct_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return distinct_rows, distinct_indices.ravel()

    def _build_rule(self, points: Floats, inputs: Inputs, level: int, breakpoints: Floats) -> _Quadrature:
        """Return the concatenated quadrature rules for all `points`, each with the same number of nodes."""
        if self._kind in ("over", "where"):
            return self._tile_region_rule(points, level)
        normal_names = set(map(get_normal_name, self._domain.coordinates))
        if self._locations.names & (normal_names - inputs.keys()):
            raise InputError(
                "an evaluation point or integration limit can depend on normal() "
                "only inside an integral over the boundary"
            )
        locations = self._locations.evaluate_columns(
            {**inputs, **bind_coordinates(self._domain.coordinates, points)}, (len(points),)
        )
        if self._kind == "along":
            return self._build_line_rule(points, inputs, locations, level, breakpoints)
        moved_points = points.copy()
        moved_points[:, self._axes] = locations
        return _Quadrature(moved_points, np.ones(len(points)), {})

    def _tile_region_rule(self, points: Floats, level: int) -> _Quadrature:
        rule = self._get_region_rule(level)
        self._validate_nesting(len(points) * len(rule.points), level)
        normals = {name: np.tile(component, len(points)) for name, component in rule.normals.items()}
        rule_points = np.repeat(points, len(rule.points), axis=0)
        rule_points[:, self._axes] = np.tile(rule.points, (len(points), 1))
        return _Quadrature(rule_points, np.tile(rule.weights, len(points)), normals)

    def _build_line_rule(
        self, points: Floats, inputs: Inputs, limits: Floats, level: int, breakpoints: Floats
    ) -> _Quadrature:
        """Return composite Gauss rules between `limits`, of shape (rows, 2), with panels that end at `breakpoints`."""
        if len(points) * len(breakpoints) * 2**level > _MAX_PANEL_COUNT:
            raise SolveError("the integrals span too many rows of a table or pulses; use fewer of them")
        starts = limits[:, :1]
        lengths = np.diff(limits)
        with np.errstate(all="ignore"):
            unit_breakpoints = np.nan_to_num((breakpoints - starts) / lengths)
        unit_breakpoints = np.clip(unit_breakpoints, 0, 1)
        unit_ends = quadrature_rules.split_unit_interval(level, unit_breakpoints)
        if self._domain.coordinates[self._axes[0]] != TIME:
            graded_ends = np.tile(quadrature_rules.grade_unit_interval(level), (len(points), 1))
            unit_ends = np.sort(np.hstack([unit_ends, graded_ends]), axis=1)
        panel_ends = starts + lengths * unit_ends
        if time := self._singular_time:
            singularities = np.r_[time.start, time.breakpoint_finder(inputs).jumps]
            nodes, weights = quadrature_rules.build_square_root_rule(panel_ends, singularities)
        else:
            nodes, weights = quadrature_rules.build_gauss_rule(panel_ends[:, :-1], panel_ends[:, 1:])
        # A panel of zero width at a limit would evaluate the integrand there, where it may be infinite.
        midpoints = limits.mean(axis=1)
        nodes = np.where(weights == 0, midpoints[:, None, None], nodes)
        points_per_row = nodes[0].size
        self._validate_nesting(len(points) * points_per_row, level)
        rule_points = np.repeat(points, points_per_row, axis=0)
        rule_points[:, self._axes[0]] = nodes.ravel()
        return _Quadrature(rule_points, weights.ravel(), {})

    def _validate_nesting(self, point_count: int, level: int) -> None:
        """Raise if an inner integral would have to be evaluated at too many of the outer one's points."""
        is_varying = not self.operand.names.isdisjoint(self._domain.coordinates)
        if level == 0 and self.operand.has_integrals and is_varying and point_count > _MAX_NESTED_POINT_COUNT:
            raise InputError("the integrals are nested too deeply to be evaluated; use fewer levels")

    def _get_region_rule(self, level: int) -> _Quadrature:
        if level not in self._region_rules:
            space = self._domain.space
            points, weights, normals = quadrature_rules.build_region_rule(space, self._region, level)
            normal_inputs = bind_normals(space.coordinates, normals) if self._region else {}
            self._region_rules[level] = _Quadrature(points, weights, normal_inputs)
        return self._region_rules[level]
