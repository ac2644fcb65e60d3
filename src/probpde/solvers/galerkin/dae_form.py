"""The symbolic analysis of a weak form for time stepping: which terms change, and which variables have index 2."""

from collections.abc import Callable, Set
from enum import Enum, auto
from functools import cache, partial

import numpy as np
import scipy.sparse
import sympy
from scipy.sparse.csgraph import maximum_bipartite_matching
from sympy import Expr

from probpde.model.formulas.arithmetic import OrderedSum, Quotient
from probpde.model.formulas.expressions import TIME, Where, get_symbol_names
from probpde.numerics.arrays import Mask
from probpde.solvers.galerkin.field_equations import UnsupportedFormError
from probpde.solvers.galerkin.integrals import CellRegion, Integral, Key, Operator, map_coefficients
from probpde.solvers.galerkin.weak_form import WeakForm


class _TermClass(Enum):
    AFFINE = auto()
    FORCING = auto()
    GENERAL = auto()


class WeakDaeForm:
    """The residual as a sum of three parts, each of which is evaluated only as often as it changes.

    Attributes:
        affine: The terms that are affine in the variables and constant in time. They become matrices.
        forcing: The terms that depend on time, but on no variable.
        general: The other terms.
        affine_jacobians: The stiffness and the mass of `affine`.
        general_jacobians: Those of `general`.
        initial_defect: The mass applied to the initial conditions minus the state.
        integrated_variables: Those of index 2, such as the pressure of an incompressible flow.
    """

    def __init__(self, weak_form: WeakForm) -> None:
        """Raise `UnsupportedFormError` if a variable of index 2 enters nonlinearly."""
        self.weak_form = weak_form
        classify = cache(partial(_classify_terms, weak_form.unknowns.keys() | set()))

        def select_terms(term_class: _TermClass) -> Operator:
            return map_coefficients(weak_form.residual, lambda terms: classify(terms).get(term_class, sympy.S.Zero))

        self.affine, self.forcing, self.general = map(select_terms, _TermClass)
        self.affine_jacobians = [weak_form.linearise_operator(self.affine, is_rate=flag) for flag in (False, True)]
        self.general_jacobians = [weak_form.linearise_operator(self.general, is_rate=flag) for flag in (False, True)]
        self.initial_defect = self._build_initial_defect()
        self.integrated_variables = self._find_index_two_variables()
        self._validate_linearity()

    def list_driven_fields(self, variable: int) -> list[int]:
        """Return the diffusive fields whose equations contain `variable`."""
        is_driven = self._find_couplings(self.weak_form.stiffness)[:, variable]
        return [field for field in self.weak_form.equations.diffusive_fields if is_driven[field]]

    def _build_initial_defect(self) -> Operator:
        equations = self.weak_form.equations
        time = equations.pde_system.time
        assert time is not None
        if time.initial_values is None:
            return []
        operator = []
        for integral in self.weak_form.mass:
            integrands: dict[Key, Expr] = {}
            for (test, trial), coefficient in integral.coefficients.items():
                assert trial is not None
                initial = time.initial_values.expressions.get(trial.variable, sympy.S.Zero)
                # The interpolant of a uniform value is exact.
                if initial.has(*equations.coordinates):
                    derivative = initial.diff(equations.coordinates[trial.kind - 1]) if trial.kind else initial
                    defect = coefficient * (equations.prepare_expression(derivative) - equations.get_symbol(trial))
                    integrands[test, None] = integrands.get((test, None), sympy.S.Zero) + defect
            if integrands:
                operator.append(Integral(integral.region, integrands))
        return operator

    def _find_index_two_variables(self) -> list[int]:
        """Return the variables without a time derivative that no constraint determines.

        Each that is selected turns the equations that contain it from constraints into differential equations.
        """
        weak_form = self.weak_form
        field_count = len(weak_form.pde_system.fields)
        is_field = np.arange(weak_form.variable_count) < field_count
        stiffness = self._find_couplings(weak_form.stiffness)
        # A field with a time derivative only on the boundary is a constraint in the interior.
        interior_mass = self._find_couplings([part for part in weak_form.mass if isinstance(part.region, CellRegion)])
        mass = self._find_couplings(weak_form.mass)
        has_rate = np.where(is_field, interior_mass.any(axis=1), mass.any(axis=1))
        selected: list[int] = []
        while True:
            is_constraint = ~has_rate & ~stiffness[:, selected].any(axis=1)
            is_algebraic = ~mass.any(axis=0)
            is_algebraic[selected] = False
            field_constraints = stiffness[is_constraint & is_field]
            # A field needs a field equation. One of these can also determine any number of scalars.
            fields = np.flatnonzero(is_algebraic & is_field & ~field_constraints.any(axis=0))
            scalars = np.flatnonzero(is_algebraic & ~is_field & ~field_constraints.any(axis=0))
            incidence = stiffness[is_constraint & ~is_field][:, scalars]
            matched_rows = maximum_bipartite_matching(scipy.sparse.csr_array(incidence.astype(int)))
            undetermined = [*fields, *scalars[matched_rows < 0]]
            if not undetermined:
                return selected
            selected.append(int(undetermined[0]))

    def _find_couplings(self, operator: Operator) -> Mask:
        """Return whether each variable's equation contains each variable."""
        couplings = np.zeros((self.weak_form.variable_count,) * 2, dtype=bool)
        for integral in operator:
            for test, trial in integral.coefficients:
                assert trial is not None
                couplings[test.variable, trial.variable] = True
        return couplings

    def _validate_linearity(self) -> None:
        """A variable of index 2 is solved for as the rate of its time integral, and the DAE is linear in its rates."""
        weak_form = self.weak_form
        rate_names = {
            name
            for name, (slot, is_rate) in weak_form.unknowns.items()
            if is_rate or slot.variable in self.integrated_variables
        }
        for integral in weak_form.stiffness:
            for (_, trial), coefficient in integral.coefficients.items():
                assert trial is not None
                if trial.variable in self.integrated_variables and get_symbol_names(coefficient) & rate_names:
                    name = weak_form.pde_system.variables[trial.variable]
                    raise UnsupportedFormError(f"{name} enters nonlinearly, and is fixed only through rates of change")


def _classify_terms(unknown_names: Set[str], expression: Expr) -> dict[_TermClass, Expr]:
    """Return `expression` as a sum with at most one term of each class. Factors are distributed over sums."""

    def is_varying(part: Expr) -> bool:
        names = get_symbol_names(part)
        return TIME in names or not names.isdisjoint(unknown_names)

    def distribute(operand: Expr, apply: Callable[[Expr], Expr]) -> dict[_TermClass, Expr]:
        return {term_class: apply(term) for term_class, term in _classify_terms(unknown_names, operand).items()}

    if not is_varying(expression):
        return {_TermClass.AFFINE: expression}
    if get_symbol_names(expression).isdisjoint(unknown_names):
        return {_TermClass.FORCING: expression}
    if expression.is_Symbol:
        return {_TermClass.AFFINE: expression}
    if isinstance(expression, sympy.Add | OrderedSum):
        parts = [_classify_terms(unknown_names, summand) for summand in expression.args]
        classes = [term_class for term_class in _TermClass if any(term_class in part for part in parts)]
        return {key: OrderedSum(*(part[key] for part in parts if key in part)) for key in classes}
    varying = [argument for argument in expression.args if is_varying(argument)]
    if len(varying) == 1:
        (operand,) = varying
        if expression.is_Mul:
            factor = sympy.Mul(*(argument for argument in expression.args if argument is not operand))
            return distribute(operand, lambda term: factor * term)
        if isinstance(expression, Quotient) and operand is expression.args[0]:
            return distribute(operand, lambda term: Quotient(term, expression.args[1]))
        if isinstance(expression, Where) and operand is expression.args[1] and expression.args[2] == 0:
            return distribute(operand, lambda term: Where(expression.args[0], term, 0))
    return {_TermClass.GENERAL: expression}
