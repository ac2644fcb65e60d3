"""The smooth surfaces on which the argument of a `Step` can change sign."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr, Symbol

from probpde.model.formulas.arithmetic import OrderedSum
from probpde.model.formulas.evaluation import Formula
from probpde.model.formulas.expressions import Maximum, Step, Where, get_symbol_names
from probpde.model.formulas.forms import bind_coordinates
from probpde.model.formulas.lookup_tables import Lookup
from probpde.numerics.arrays import Floats, Values

# The number of branches is exponential in the number of abs() and max() calls. Beyond this, a level set is kept whole.
_MAX_BRANCH_COUNT = 256
# A table with more intervals than this samples a smooth curve, so its kinks are not resolved one by one.
_MAX_TABLE_INTERVALS = 100


class Surface:
    """The zero set of an expression in the coordinates and the parameters.

    Attributes:
        formula: The expression.
        parameters: The names of the parameters that move the surface.
    """

    def __init__(self, expression: Expr, coordinates: Sequence[str]) -> None:
        self.expression = expression
        self.coordinates = tuple(coordinates)
        self.formula = Formula(expression)
        self.parameters = self.formula.names - set(coordinates)

    def evaluate(self, points: Floats, values: Values) -> Floats:
        """Return the expression at `points`, of shape (..., d), with shape (...)."""
        return self._evaluate_formula(self.formula, points, values)[..., 0]

    def linearise(self, points: Floats, values: Values, levels: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Return the first-order estimate of the signed distance, with shape (...), and the unit normal.

        The distance is to the set on which the expression equals `levels`. Both are NaN where the gradient is zero.
        """
        outputs = self._evaluate_formula(self._formula_with_gradient, points, values)
        outputs[..., 0] -= levels
        with np.errstate(all="ignore"):
            outputs /= np.linalg.norm(outputs[..., 1:], axis=-1, keepdims=True)
        outputs[~np.isfinite(outputs)] = np.nan
        return outputs[..., 0], outputs[..., 1:]

    @cached_property
    def _formula_with_gradient(self) -> Formula:
        return Formula(self.expression, *(self.expression.diff(Symbol(name)) for name in self.coordinates))

    def _evaluate_formula(self, formula: Formula, points: Floats, values: Values) -> Floats:
        rows = points.reshape(-1, len(self.coordinates))
        outputs = formula.evaluate_columns({**values, **bind_coordinates(self.coordinates, rows)}, (len(rows),))
        return outputs.reshape(*points.shape[:-1], len(formula.expressions))


def split_level_set(level_set: Expr, coordinates: Sequence[str]) -> list[Expr]:
    """Return smooth expressions whose zero sets together contain every point at which `level_set` changes sign.

    >>> x = Symbol("x")
    >>> split_level_set(1 - Maximum(x, -x), ["x"])
    [1 - x, x + 1]
    """
    smooth_branches: dict[Expr, None] = {}
    pending = [level_set]
    while pending:
        if len(smooth_branches) + len(pending) > _MAX_BRANCH_COUNT:
            return [level_set]
        expression = pending.pop(0)
        if get_symbol_names(expression).isdisjoint(coordinates):
            continue
        if branches := _list_branches(expression, coordinates):
            pending += [branch for branch in branches if branch not in pending]
        else:
            smooth_branches[expression] = None
    return list(smooth_branches)


def _list_branches(expression: Expr, coordinates: Sequence[str]) -> list[Expr]:
    """Return the factors of `expression`, or its cases at one kink or jump. The list is empty if it has neither."""
    if expression.is_Mul or (isinstance(expression, OrderedSum) and len(expression.args) == 1):
        return list(expression.args)
    for node in sympy.preorder_traversal(expression):
        if not isinstance(node, Maximum | Where | Step | Lookup):
            continue
        variables = get_symbol_names(node).intersection(coordinates)
        if not variables:
            continue
        if isinstance(node, Maximum):
            return [expression.xreplace({node: case}) for case in node.args]
        if isinstance(node, Where):
            return [*(expression.xreplace({node: case}) for case in node.args[1:]), *_list_jumps(node.args[0])]
        if isinstance(node, Step):
            return [*(expression.xreplace({node: sympy.Integer(side)}) for side in (0, 1)), node.args[0]]
        table, argument = node.args
        # The zeros of a function of one coordinate are found directly.
        if len(table.knots) <= _MAX_TABLE_INTERVALS and len(get_symbol_names(expression).intersection(coordinates)) > 1:
            intervals = zip(table.knots.tolist(), table.start_values.tolist(), table.slopes.tolist(), strict=True)
            return [expression.xreplace({node: start + slope * (argument - knot)}) for knot, start, slope in intervals]
    return []


def _list_jumps(expression: Expr) -> list[Expr]:
    return [step.args[0] for step in sorted(expression.atoms(Step), key=sympy.default_sort_key)]
