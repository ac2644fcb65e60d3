"""A PDE system's weak form on its base mesh: what all levels and orders share."""

import importlib.util
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probpde.errors import SolveError
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Values
from probpde.numerics.caching import BoundedCache, IdentityKey
from probpde.numerics.functionals import Functionals
from probpde.solvers.galerkin.boundary_terms import BoundaryTerms
from probpde.solvers.galerkin.field_equations import FieldEquations, UnsupportedFormError
from probpde.solvers.galerkin.grading import SizeTargets, find_feature_targets
from probpde.solvers.galerkin.meshing.generation import generate_mesh, get_unmeshable_reason
from probpde.solvers.galerkin.point_location import PointLocator
from probpde.solvers.galerkin.singular_ends import find_singular_ends
from probpde.solvers.galerkin.surface_features import SurfaceFeatures
from probpde.solvers.galerkin.weak_form import WeakForm
from probpde.solvers.scaling import get_sample_points

# An inference starts a solver at the priors' medians and another at the mode, and both can usually share these.
_SYMBOLIC_FORMS = BoundedCache[Hashable, tuple[FieldEquations, list[BoundaryTerms]] | str](8)
_WEAK_PROBLEMS = BoundedCache[Hashable, "WeakProblem"](4)
# The base mesh is the same while no diffusion length changes by this factor, relative to the others.
_AXIS_SCALE_RATIO = 3.0
# Of an axis. The base mesh resolves a thicker layer without help.
_MAX_LAYER_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class WeakProblem:
    weak_form: WeakForm
    values: Values
    """Those for which the interfaces were meshed."""

    def find_feature_targets(self, values: Values) -> SizeTargets:
        """Every level asks, and mostly for the same positions of the features."""
        key = tuple(values[name] for name in sorted(self.feature_parameters))
        return self._feature_targets.get_or_compute(key, lambda: find_feature_targets(self._sourceless_system, values))

    @property
    def feature_parameters(self) -> set[str]:
        """The parameters that move a narrow coefficient or source, other than a point source."""
        return self._sourceless_system.feature_parameters

    @cached_property
    def _sourceless_system(self) -> PdeSystem:
        return replace(self.weak_form.pde_system, point_sources=())

    @cached_property
    def _feature_targets(self) -> BoundedCache[Hashable, SizeTargets]:
        return BoundedCache(4)

    @cached_property
    def locator(self) -> PointLocator:
        mesh = self.weak_form.domain.mesh
        centres = np.full((len(mesh), 1, mesh.dimension + 1), 1 / (mesh.dimension + 1))
        points = mesh.map_points(np.arange(len(mesh)), centres)[:, 0]
        return PointLocator(mesh, self.weak_form.pde_system.materials.label_points(points, self.values))

    @cached_property
    def surface_features(self) -> SurfaceFeatures:
        weak_form = self.weak_form
        return SurfaceFeatures.from_labels(
            weak_form.domain.mesh, weak_form.facet_conditions, self.locator.cell_materials
        )


def get_unsupported_reason(pde_system: PdeSystem) -> str | None:
    """Return why the steady or spatial `pde_system` has no Galerkin discretisation, or None if it may have one."""
    if pde_system.domain.dimension > 1 and not importlib.util.find_spec("ngsolve"):
        return "NGSolve is not installed; it has no wheel for Linux on ARM"
    if reason := get_unmeshable_reason(pde_system):
        return reason
    forms = _get_symbolic_forms(pde_system)
    return forms if isinstance(forms, str) else None


def get_weak_problem(pde_system: PdeSystem, values: Values, axis_scales: Floats, layer_widths: Floats) -> WeakProblem:
    forms = _get_symbolic_forms(pde_system)
    if isinstance(forms, str):
        raise UnsupportedFormError(forms)
    exponents = np.round(np.log(axis_scales / axis_scales.max()) / np.log(_AXIS_SCALE_RATIO))
    layer_widths = np.where(
        layer_widths < _MAX_LAYER_FRACTION * pde_system.domain.widths[:, None], layer_widths, np.inf
    )
    layer_widths = 2 ** np.round(np.log2(layer_widths))
    singular_ends = find_singular_ends(pde_system, values)
    for end in singular_ends:
        layer_widths[0, int(end.direction < 0)] = end.width
    geometry_values = {name: values[name] for name in pde_system.geometry_parameters}

    def build_problem() -> WeakProblem:
        domain = generate_mesh(pde_system, values, _AXIS_SCALE_RATIO**exponents, layer_widths)
        domain = replace(domain, singular_ends=singular_ends)
        return WeakProblem(WeakForm(*forms, domain, geometry_values), geometry_values)

    key = forms[0], *exponents.tolist(), layer_widths.tobytes(), *singular_ends, *geometry_values.values()
    return _WEAK_PROBLEMS.get_or_compute(key, build_problem)


def compute_axis_scales(pde_system: PdeSystem, values: Values) -> Floats:
    """Return the lengths along each axis that diffusion treats as equal: the square roots of the diffusivities."""
    points = get_sample_points(pde_system)
    inputs = next(iter(pde_system.iterate_snapshots(values)))
    log_scales = []
    for equation in pde_system.equations:
        rows, _ = equation.linearise_about_function(_evaluate_unit_function, points, inputs)
        diffusivities = np.zeros((len(points), pde_system.domain.dimension))
        for term, weights in zip(rows.terms, rows.weights.T, strict=True):
            if max(term.orders) == 2:
                diffusivities[:, term.orders.index(2)] += np.abs(weights)
        is_usable = (np.isfinite(diffusivities) & (diffusivities > 0)).all(axis=1)
        log_scales += list(np.log(diffusivities[is_usable]) / 2)
    if not log_scales:
        return np.ones(pde_system.domain.dimension)
    mean_log_scales = np.mean(log_scales, axis=0)
    return np.exp(mean_log_scales - mean_log_scales.max())


def _evaluate_unit_function(functionals: Functionals) -> Floats:
    return np.ones(len(functionals))


def _get_symbolic_forms(pde_system: PdeSystem) -> tuple[FieldEquations, list[BoundaryTerms]] | str:
    def derive_forms() -> tuple[FieldEquations, list[BoundaryTerms]] | str:
        try:
            equations = FieldEquations(pde_system)
            return equations, [BoundaryTerms(equations, condition) for condition in pde_system.conditions.on_boundary]
        except SolveError as error:
            return str(error)

    return _SYMBOLIC_FORMS.get_or_compute(IdentityKey(pde_system), derive_forms)
