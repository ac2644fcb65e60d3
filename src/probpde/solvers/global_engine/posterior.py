"""One Gaussian process for each field in each material, conditioned on given rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probpde.gp.conditioning import Conditioner, PosteriorMean
from probpde.gp.devices import get_device
from probpde.model.pde.point_sources import SingularPart
from probpde.model.system import PdeSystem
from probpde.numerics.arrays import Floats, Indices, Values
from probpde.numerics.functionals import Functionals, Mean, Term
from probpde.solvers.collocation.coordinate_maps import map_functionals
from probpde.solvers.global_engine.settings import KernelGridSettings
from probpde.solvers.protocols import AbstractField, Sum


@dataclass(frozen=True, eq=False)
class KernelSpace:
    """Rewrites functionals of the user's fields as functionals of independent processes of unit scale."""

    pde_system: PdeSystem
    settings: KernelGridSettings
    values: Values
    labels: Indices
    """The materials that have nodes."""

    @classmethod
    def from_rows(
        cls, rows: Functionals, pde_system: PdeSystem, settings: KernelGridSettings, values: Values
    ) -> KernelSpace:
        return cls(pde_system, settings, values, np.unique(pde_system.materials.label_points(rows.points, values)))

    def __call__(self, functionals: Functionals) -> Functionals:
        mapped = map_functionals(functionals, self.settings.coordinate_maps, self.settings.lengths)
        materials = self.pde_system.materials
        field_count = len(self.pde_system.fields)
        material_count = len(self.labels)
        if field_count == material_count == 1 and not materials.level_sets:
            return mapped
        weights = mapped.weights * [self.settings.scales[term.field] for term in mapped.terms]
        material_indices = materials.find_material_indices(functionals.points, self.values, self.labels)
        terms = [
            Term(term.field + field_count * index, term.orders)
            for index in range(material_count)
            for term in mapped.terms
        ]
        weights = np.hstack([weights * (material_indices == index)[:, None] for index in range(material_count)])
        return Functionals(mapped.points, tuple(terms), weights, mapped.sums)

    def build_conditioner(self, rows: Functionals) -> Conditioner:
        process_count = len(self.pde_system.fields) * len(self.labels)
        device = get_device(self.pde_system.solver_settings.device)
        return Conditioner(self.settings.kernel, self(rows), process_count, device)


@dataclass(frozen=True, eq=False)
class GlobalMean:
    """A posterior mean in the user's coordinates. It references no matrix."""

    space: KernelSpace
    kernel_mean: PosteriorMean

    def __call__(self, functionals: Functionals) -> Floats:
        return self.kernel_mean(self.space(functionals))


class GlobalField(AbstractField):
    """A Gaussian process for the smooth part of the solution, plus the singular part of any point sources."""

    def __init__(self, space: KernelSpace, conditioner: Conditioner, rhs: Floats, singular: SingularPart) -> None:
        self._space = space
        self._conditioner = conditioner
        self._singular = singular
        self._smooth = GlobalMean(space, conditioner.compute_mean(rhs))
        self.amplitude = self._smooth.kernel_mean.amplitude

    def evaluate_mean(self, functionals: Functionals) -> Floats:
        return self._smooth(functionals) + self._singular(functionals)

    @property
    def detached_mean(self) -> Mean:
        return Sum(self._smooth, self._singular)

    def evaluate_variance(self, functionals: Functionals) -> Floats:
        return self.amplitude * self._conditioner.compute_variance(self._space(functionals))

    def evaluate_covariance(self, left: Functionals, right: Functionals) -> Floats:
        mapped_left = self._space(left)
        mapped_right = mapped_left if right is left else self._space(right)
        return self.amplitude * self._conditioner.compute_covariance(mapped_left, mapped_right)

    def compute_rhs_weights(self, functionals: Functionals) -> Floats:
        """Return the derivatives of the mean of `functionals` with respect to each row's right-hand side."""
        return self._conditioner.compute_weights(self._space(functionals))

    def estimate_rounding_error(self, functionals: Functionals) -> Floats:
        return self._smooth.kernel_mean.estimate_rounding_error(self._space(functionals))


class GlobalFactors:
    """The factorised Gram matrix of some rows, or of their weak `averaging`, for any right-hand side."""

    def __init__(
        self, pde_system: PdeSystem, settings: KernelGridSettings, values: Values, averaging: Any, rows: Functionals
    ) -> None:
        self._pde_system = pde_system
        self._averaging = averaging
        self._rows = rows if averaging is None else rows.combine_rows(averaging)
        self._space = KernelSpace.from_rows(self._rows, pde_system, settings, values)
        self._conditioner = self._space.build_conditioner(self._rows)

    def __call__(self, rhs: Floats, values: Values) -> GlobalField:
        singular = SingularPart(self._pde_system.point_sources, self._pde_system.domain, values)
        if self._averaging is not None:
            rhs = self._averaging @ rhs
        return GlobalField(self._space, self._conditioner, rhs - singular(self._rows), singular)
