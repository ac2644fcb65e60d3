"""Generates CUDA C for one entry of a Gram matrix, by running the NumPy code on tracers that record each operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from probpde.gp.kernels import AbstractKernel
from probpde.numerics.arrays import Floats
from probpde.numerics.functionals import Functionals, Term

_C_TEMPLATES = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.divide: "{} / {}",
    np.negative: "-{}",
    np.exp: "exp({})",
    np.sqrt: "sqrt({})",
    np.maximum: "fmax({}, {})",
    np.minimum: "fmin({}, {})",
}


class _Tracer(NDArrayOperatorsMixin):
    """A C variable. Arithmetic on it records the expression and returns a tracer for the result."""

    def __init__(self, name: str, variables: dict[str, str]) -> None:
        """`variables` is shared by all tracers, and maps each recorded expression to the name of its variable."""
        self.name = name
        self._variables = variables

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        constants = [operand for operand in operands if not isinstance(operand, _Tracer)]
        # Most coefficients of an expansion are zero, so constant folding removes most of the code.
        if ufunc is np.multiply and constants == [0]:
            return 0.0
        if (ufunc is np.add and constants == [0]) or (ufunc is np.multiply and constants == [1]):
            return self
        expression = _C_TEMPLATES[ufunc].format(*map(_format_operand, operands))
        name = self._variables.setdefault(expression, f"v{len(self._variables)}")
        return _Tracer(name, self._variables)


def _format_operand(operand: Any) -> str:
    return operand.name if isinstance(operand, _Tracer) else f"({float(operand)!r})"


def _to_object_array(*items: Any) -> Any:
    """Return `items` as an array of shape (1, items)."""
    array = np.empty((1, len(items)), dtype=object)
    for column, item in enumerate(items):
        array[0, column] = item
    return array


@dataclass(frozen=True)
class _TracingKernel:
    """Passes a bare tracer to `kernel`, since `np.maximum` on an object array would compare the tracers."""

    kernel: AbstractKernel

    def evaluate_family(self, squared_distance: Floats, max_order: int) -> list[Floats]:
        members = self.kernel.evaluate_family(squared_distance[0, 0], max_order)
        return [_to_object_array(member) for member in members]


def generate_entry_source(
    compute_block: Callable[..., Floats],
    kernel: AbstractKernel,
    dimension: int,
    left_terms: tuple[Term, ...],
    right_terms: tuple[Term, ...],
) -> tuple[list[str], str]:
    """Trace `compute_block(kernel, left, right)` on one left and one right functional.

    Returns:
        The names of the inputs, and C statements that assign the variable `entry`. The inputs are the coordinates and
        then the weights of the left functional, followed by those of the right functional.
    """
    variables: dict[str, str] = {}
    input_names = []
    operands = []
    for side, terms in (("left", left_terms), ("right", right_terms)):
        tracers = [_Tracer(f"{side}{index}", variables) for index in range(dimension + len(terms))]
        points = _to_object_array(*tracers[:dimension])
        weights = _to_object_array(*tracers[dimension:])
        operands.append(Functionals(points, terms, weights))
        input_names += [tracer.name for tracer in tracers]
    entry = compute_block(_TracingKernel(kernel), *operands)[0, 0]
    statements = [f"const double {name} = {expression};" for expression, name in variables.items()]
    statements.append(f"entry = {_format_operand(entry)};")
    return input_names, "\n".join(statements)
