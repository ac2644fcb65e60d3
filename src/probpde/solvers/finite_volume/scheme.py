"""A mesh and its bisections, with the control of their time steps."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from probpde.errors import SolveError
from probpde.numerics.arrays import Values
from probpde.numerics.caching import BoundedCache
from probpde.solvers.finite_volume.adaptation import fit_mesh
from probpde.solvers.finite_volume.bdf_integrator import BdfIntegrator, StepPlan
from probpde.solvers.finite_volume.discrete_form import DiscreteForm
from probpde.solvers.finite_volume.error_norm import StepControl
from probpde.solvers.finite_volume.mesh import IntervalMesh
from probpde.solvers.finite_volume.moving_equations import MovingStepEquations
from probpde.solvers.finite_volume.posterior import FiniteVolumeMean
from probpde.solvers.finite_volume.step_equations import StepEquations, create_layout


class Resolution(NamedTuple):
    bisection_count: int
    tolerance: float
    """The RMS error of one time step, relative to the scales of the variables."""

    @property
    def key(self) -> tuple[int, str]:
        """Equal for tolerances that differ by rounding."""
        return self.bisection_count, f"{self.tolerance:.9e}"


class Scheme:
    """Results depend only on the arguments, never on earlier calls."""

    def __init__(self, form: DiscreteForm, mesh: IntervalMesh, values: Values, control: StepControl) -> None:
        """`values` are those to which `mesh` was adapted."""
        self.form = form
        self.mesh = mesh
        self.values = dict(values)
        self.control = control
        pde_system = form.pde_system
        self._input_names = [*pde_system.priors, *pde_system.functions, *pde_system.mixed_indicators]
        self._means = BoundedCache[Hashable, FiniteVolumeMean](6)
        self._plans: dict[Hashable, StepPlan] = {}
        self._breakpoints = astuple(form.time.breakpoint_finder(values))
        self._meshes = BoundedCache[Hashable, IntervalMesh](12)

    def get_mesh(self, values: Values, bisection_count: int) -> IntervalMesh:
        """Return the mesh that has its interfaces and narrow features where `values` put them."""

        def build_mesh() -> IntervalMesh:
            if bisection_count:
                return self.get_mesh(values, bisection_count - 1).bisect_cells()
            return fit_mesh(self.form, self.mesh, values) if key != reference_key else self.mesh

        key, reference_key = ([item[name] for name in self.form.mesh_parameters] for item in (values, self.values))
        return self._meshes.get_or_compute((bisection_count, *key), build_mesh)

    def solve_values(self, values: Values, resolution: Resolution) -> FiniteVolumeMean:
        key = *resolution.key, *(values[name] for name in self._input_names)
        return self._means.get_or_compute(key, lambda: self._solve_together([values], resolution)[0])

    def solve_batch(self, members: Sequence[Values], resolution: Resolution) -> list[FiniteVolumeMean | SolveError]:
        """Return the solution for each of `members`, or its error. Those that can share their time steps do."""
        results: dict[int, FiniteVolumeMean | SolveError] = {}
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, values in enumerate(members):
            try:
                groups[self._get_group_key(values, resolution)].append(index)
            except SolveError as error:
                results[index] = error
        pending = list(groups.values())
        while pending:
            indices = pending.pop()
            try:
                means = self._solve_together([members[index] for index in indices], resolution)
                results |= zip(indices, means, strict=True)
            except SolveError as error:
                if len(indices) == 1:
                    results[indices[0]] = error
                else:
                    pending += [[index] for index in indices]
        return [results[index] for index in range(len(members))]

    def _get_group_key(self, values: Values, resolution: Resolution) -> Hashable:
        mesh = self.get_mesh(values, resolution.bisection_count)
        breakpoints = self.form.time.breakpoint_finder(values)
        arrays = mesh.interface_cells, breakpoints.edges, breakpoints.jumps, breakpoints.impulses
        functions = [values[name] for name in self.form.pde_system.functions]
        return create_layout(self.form, mesh, values), *(array.tobytes() for array in arrays), *functions

    @np.errstate(all="ignore")
    def _solve_together(self, members: Sequence[Values], resolution: Resolution) -> list[FiniteVolumeMean]:
        """Integrate with shared steps. `members` must have the same group key."""
        meshes = [self.get_mesh(values, resolution.bisection_count) for values in members]
        layout = create_layout(self.form, meshes[0], members[0])
        equations = (MovingStepEquations if self.form.is_moving else StepEquations)(layout, meshes, members)
        is_reference = len(members) == 1 and all(members[0][name] == self.values[name] for name in self._input_names)
        plan = None if is_reference else self._get_plan(members[0], resolution)
        breakpoints = self.form.time.breakpoint_finder(members[0])
        integrator = BdfIntegrator(equations, breakpoints, self.control, resolution.tolerance, plan)
        trajectories = integrator.integrate_states()
        if is_reference:
            self._plans[resolution.key] = integrator.steps
        return [
            FiniteVolumeMean(layout, mesh, dict(values), trajectory)
            for mesh, values, trajectory in zip(meshes, members, trajectories, strict=True)
        ]

    def _get_plan(self, values: Values, resolution: Resolution) -> StepPlan | None:
        """Return the steps at the reference values, if the forcing has the same breakpoints there as at `values`."""
        find_breakpoints = self.form.time.breakpoint_finder
        if not all(map(np.array_equal, astuple(find_breakpoints(values)), self._breakpoints, strict=True)):
            return None
        if resolution.key not in self._plans:
            self._plans[resolution.key] = {}
            with contextlib.suppress(SolveError):
                self.solve_values(self.values, resolution)
        return self._plans[resolution.key]
