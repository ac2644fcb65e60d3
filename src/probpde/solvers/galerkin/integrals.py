"""Integrals of formulas times test and trial functions: the symbolic input of assembly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sympy import Expr

from probpde.model.formulas.evaluation import Formula
from probpde.model.pde.integration_regions import QuadratureRule
from probpde.numerics.arrays import Mask, Values

PENALTY = "(penalty)"
"""The input that is Nitsche's penalty on a facet, an inverse length."""
NODE_SPACING = "(node spacing)"
"""The input that is a cell's diameter over the order."""


def get_side_name(level_set_index: int) -> str:
    """Return the name of the input that is 1 in the cells where a level set is non-negative, and 0 elsewhere."""
    return f"(side {level_set_index})"


def get_reference_name(parameter: str) -> str:
    """Return the name of the input that holds the value of `parameter` for which the discretisation was made."""
    return f"(reference {parameter})"


def get_offset_name(variable: int) -> str:
    """Return the name of the input that is the typical value of a field, from which a linear problem measures it."""
    return f"(offset {variable})"


class Slot(NamedTuple):
    """A field or scalar, with `kind` 0 for its value and 1 + a for its derivative along axis a."""

    variable: int
    kind: int = 0


@dataclass(frozen=True)
class CellRegion:
    """The whole domain."""

    is_fluctuation: bool = False
    """Whether gradients lose their projection on the polynomials of two degrees below the order."""


@dataclass(frozen=True, eq=False)
class FacetRegion:
    """Facets of the base mesh, each seen from one cell."""

    is_selected: Mask
    """Shape (base cells, d + 1)."""
    sides: Mask
    """The sign of each level set next to the selected facets, in their order, with shape (facets, level sets)."""


@dataclass(frozen=True, eq=False)
class PointRegion:
    """A point, or a quadrature rule that does not follow the mesh."""

    build_rule: Callable[[Values, int], QuadratureRule]
    """Takes the parameter values, and the number of unknowns as a measure of the resolution."""
    names: frozenset[str] = frozenset()
    """The parameters that move it."""


type Region = CellRegion | FacetRegion | PointRegion
type Key = tuple[Slot, Slot | None]
"""The test function, and for a matrix the trial function."""


@dataclass(frozen=True, eq=False)
class Integral:
    """The sum over `coefficients` of the integral of each, times its test function and any trial function."""

    region: Region
    coefficients: Mapping[Key, Expr]

    @cached_property
    def formula(self) -> Formula:
        return Formula(*self.coefficients.values())

    @property
    def names(self) -> frozenset[str]:
        return self.formula.names | self.region.names if isinstance(self.region, PointRegion) else self.formula.names


type Operator = Sequence[Integral]
"""A vector or a matrix, as a sum of integrals."""


def map_coefficients(operator: Operator, transform: Callable[[Expr], Expr]) -> Operator:
    """Apply `transform` to each coefficient, and drop those that become zero."""
    integrals = []
    for integral in operator:
        transformed = {key: transform(coefficient) for key, coefficient in integral.coefficients.items()}
        if nonzero := {key: coefficient for key, coefficient in transformed.items() if coefficient != 0}:
            integrals.append(Integral(integral.region, nonzero))
    return integrals
