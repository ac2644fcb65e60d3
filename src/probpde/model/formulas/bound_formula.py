"""A formula with some inputs fixed, as the shortest sequence of binary NumPy calls that rounds in the same way.

In an integrator's inner loop the number of calls sets the cost. So fixed subexpressions are precomputed, a repeated
partial product is computed once, and a change of sign is carried along until a subtraction absorbs it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

type _Instruction = tuple[int, Callable[[Any, Any], Any], int, int]
"""The result slot, the operation and the slots of its two operands."""


class Operand(NamedTuple):
    """The value in `slot`, or its negative."""

    slot: int
    is_negated: bool = False


class BoundFormula:
    """Build it with `add_input`, `add_constant`, `add_call` and `end_stage`. Its callers suppress NumPy's warnings."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._fixed_slots: set[int] = set()
        self._input_slots: list[int] = []
        self._slots_by_key: dict[object, int] = {}
        self._instructions: list[_Instruction] = []
        self._stages: list[tuple[list[_Instruction], list[int]]] = []

    def __call__(self, *inputs: Any) -> list[Any]:
        """Return the outputs of the first stage, given the varying inputs by position."""
        for slot, value in zip(self._input_slots, inputs, strict=True):
            self._values[slot] = value
        return self.evaluate_stage(0)

    def evaluate_stage(self, index: int) -> list[Any]:
        """Return the outputs of a stage, for the inputs of the last call. The stages before it must have run."""
        values = self._values
        instructions, output_slots = self._stages[index]
        for slot, operation, first, second in instructions:
            values[slot] = operation(values[first], values[second])
        return [values[slot] for slot in output_slots]

    def add_input(self) -> Operand:
        self._input_slots.append(self._append_value(None))
        return Operand(self._input_slots[-1])

    def add_constant(self, value: Any) -> Operand:
        is_number = isinstance(value, float | np.ndarray) and np.ndim(value) == 0
        key = abs(float(value)) if is_number else object()
        if key not in self._slots_by_key:
            self._slots_by_key[key] = self._append_value(np.float64(abs(value)) if is_number else value)
            self._fixed_slots.add(self._slots_by_key[key])
        return Operand(self._slots_by_key[key], bool(is_number and value < 0))

    def add_call(self, function: Callable[..., Any], operands: Sequence[Operand]) -> Operand:
        """Return `function` of the `operands`. A sum or a product of many is taken from left to right."""
        if function in (operator.add, operator.mul) and len(operands) > 2:
            return functools.reduce(lambda *pair: self.add_call(function, pair), operands)
        if all(map(self.is_fixed, operands)):
            return self.add_constant(function(*map(self._get_fixed_value, operands)))
        if function is operator.add:
            return self._add_sum(*operands)
        if function in (operator.mul, np.divide):
            return self._add_product(function, *operands)
        if function is operator.call and isinstance(self._values[operands[0].slot], operator.itemgetter):
            return Operand(self._append_call(function, operands[0].slot, operands[1].slot), operands[1].is_negated)
        return Operand(self._append_call(function, *map(self._resolve_sign, operands)))

    def end_stage(self, outputs: Sequence[Operand]) -> None:
        output_slots = [self._resolve_sign(output) for output in outputs]
        self._stages.append((self._instructions, output_slots))
        self._instructions = []

    def is_fixed(self, operand: Operand) -> bool:
        return operand.slot in self._fixed_slots

    def _add_sum(self, first: Operand, second: Operand) -> Operand:
        slots = sorted([first.slot, second.slot])
        if first.is_negated == second.is_negated:
            return Operand(self._append_call(operator.add, *slots), first.is_negated)
        positive, negative = (second.slot, first.slot) if first.is_negated else (first.slot, second.slot)
        if (operator.sub, negative, positive) in self._slots_by_key:
            return Operand(self._append_call(operator.sub, negative, positive), is_negated=True)
        return Operand(self._append_call(operator.sub, positive, negative))

    def _add_product(self, function: Callable[..., Any], first: Operand, second: Operand) -> Operand:
        is_negated = first.is_negated != second.is_negated
        slots = [first.slot, second.slot]
        if function is operator.mul:
            if (unit_slot := self._slots_by_key.get(1.0)) in slots:
                return Operand(slots[slots[0] == unit_slot], is_negated)
            # An array's operator is faster than that of a NumPy scalar, which first tries to convert the array.
            slots.sort(key=lambda slot: (slot in self._fixed_slots, -slot))
        return Operand(self._append_call(function, *slots), is_negated)

    def _resolve_sign(self, operand: Operand) -> int:
        if not operand.is_negated:
            return operand.slot
        if not self.is_fixed(operand):
            return self._append_call(operator.neg, operand.slot)
        slot = self._append_value(self._get_fixed_value(operand))
        self._fixed_slots.add(slot)
        return slot

    def _get_fixed_value(self, operand: Operand) -> Any:
        return -self._values[operand.slot] if operand.is_negated else self._values[operand.slot]

    def _append_value(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _append_call(self, function: Callable[..., Any], *slots: int) -> int:
        """Return the slot of the result, which is that of an earlier equal call if there is one."""
        key = function, *slots
        if key not in self._slots_by_key:
            self._slots_by_key[key] = result = self._append_value(None)
            values = self._values
            if len(slots) == 2:
                self._instructions.append((result, function, *slots))
            elif len(slots) == 1:
                self._instructions.append((result, lambda value, _: function(value), slots[0], slots[0]))
            else:
                # The instruction ignores its operands, and reads the values directly.
                self._instructions.append((result, lambda *_: function(*[values[slot] for slot in slots]), 0, 0))
        return self._slots_by_key[key]
