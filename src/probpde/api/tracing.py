"""Python functions in place of formulas.

Each function is called once, on tracers that record its operations as a formula. It then has exact derivatives, and
the problem can be pickled and saved like one from a file.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from probpde.errors import InputError, prefix_errors, truncate_text
from probpde.model.formulas.evaluation import ELEMENTARY_FUNCTIONS

_FORMULA_TEMPLATES: dict[Any, str] = {
    **{function: name + "({})" for name, (_, function) in ELEMENTARY_FUNCTIONS.items()},
    np.add: "({} + {})",
    np.subtract: "({} - {})",
    np.multiply: "({}*{})",
    np.divide: "({}/{})",
    np.power: "({}^{})",
    np.square: "({}^2)",
    np.negative: "(-{})",
    np.positive: "{}",
    np.sqrt: "sqrt({})",
    np.absolute: "abs({})",
    np.maximum: "max({}, {})",
    np.minimum: "min({}, {})",
    np.arctan2: "atan2({}, {})",
    np.hypot: "sqrt({}^2 + {}^2)",
    np.log10: "(log({})/log(10))",
    special.expit: "(1/(1 + exp(-{})))",
    np.less: "({} < {})",
    np.less_equal: "({} <= {})",
    np.greater: "({} > {})",
    np.greater_equal: "({} >= {})",
    **dict.fromkeys([np.bitwise_and, np.logical_and], "({} and {})"),
    **dict.fromkeys([np.bitwise_or, np.logical_or], "({} or {})"),
    **dict.fromkeys([np.invert, np.logical_not], "(not {})"),
    np.equal: "({} = {})",
    np.not_equal: "({} != {})",
    np.where: "where({}, {}, {})",
    np.clip: "min(max({}, {}), {})",
}


def trace_functions(content: Any, key_path: str = "") -> Any:
    """Return the keys of a problem, with each function among their values replaced by its formula."""
    if isinstance(content, Mapping):
        return {
            key: value if key == "file" else trace_functions(value, f"{key_path}.{key}".lstrip("."))
            for key, value in content.items()
        }
    if isinstance(content, list):
        return [trace_functions(item, f"{key_path}[{number}]") for number, item in enumerate(content, start=1)]
    if callable(content):
        with prefix_errors(key_path):
            return _trace_function(content)
    return content


def _trace_function(function: Callable[..., Any]) -> str:
    """Return the formula of a function of the problem's names, such as x or u_x. Arguments with defaults keep them."""
    try:
        arguments = inspect.signature(function).parameters.values()
        names = [argument.name for argument in arguments if argument.default is argument.empty]
        return _to_formula(function(**{name: _Tracer(name) for name in names}))
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"this function cannot be traced ({truncate_text(str(error), 100)}). Name its arguments as in the problem, "
            "and use arithmetic and NumPy's functions, with np.where for a condition; measured values go in `tables`"
        ) from None


def _to_formula(value: Any) -> str:
    if isinstance(value, _Tracer):
        return value.formula
    if not isinstance(value, Real) or not math.isfinite(value):
        raise TypeError(f"it uses {truncate_text(repr(value), 30)}, which is not a finite number")
    number = float(value)
    return repr(number) if number >= 0 else f"({number!r})"


class _Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, formula: str) -> None:
        self.formula = formula

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> _Tracer:
        # `a += b` arrives with `out`, which can be ignored because Python binds the result to the name anyway.
        if function not in _FORMULA_TEMPLATES or method != "__call__" or options.keys() - {"out"}:
            raise TypeError(f"formulas do not support {function.__name__}")
        return _Tracer(_FORMULA_TEMPLATES[function].format(*map(_to_formula, inputs)))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> _Tracer:
        template = _FORMULA_TEMPLATES.get(function)
        if template is None or options or len(inputs) != template.count("{}"):
            raise TypeError(f"formulas do not support this call of {function.__name__}")
        return _Tracer(template.format(*map(_to_formula, inputs)))

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("it needs an array of numbers")

    def __bool__(self) -> bool:
        raise TypeError("it branches with `if`, `and` or `or`")
