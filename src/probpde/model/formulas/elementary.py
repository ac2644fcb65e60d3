"""The elementary functions as SymPy classes that never rewrite their arguments.

SymPy's own are exact over the reals, but not in floating point: erfc(−a) becomes 2 − erfc(a), which cancels, and
exp(1000·x − 1000) becomes two factors, one of which overflows. Its hyperbolic functions can also take hours to split
an argument into real and imaginary parts. Each class is named as users write it, and prints that way.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import scipy.special
import sympy
from sympy import Expr

from probpde.model.formulas.arithmetic import build_power


class AbstractElementary(sympy.Function):
    numeric: ClassVar[Callable[..., Any]]
    """The implementation for arrays."""

    @classmethod
    def eval(cls, *arguments: Expr) -> Expr | None:
        if not all(argument.is_Number for argument in arguments):
            return None
        with np.errstate(all="ignore"):
            return sympy.Float(float(cls.numeric(*map(float, arguments))))


class exp(AbstractElementary):
    numeric = np.exp

    def fdiff(self, argindex: int = 1) -> Expr:
        return self


class sin(AbstractElementary):
    numeric = np.sin

    def fdiff(self, argindex: int = 1) -> Expr:
        return cos(*self.args)


class cos(AbstractElementary):
    numeric = np.cos

    def fdiff(self, argindex: int = 1) -> Expr:
        return -sin(*self.args)


class tan(AbstractElementary):
    numeric = np.tan

    def fdiff(self, argindex: int = 1) -> Expr:
        return 1 + self**2


class asin(AbstractElementary):
    numeric = np.arcsin

    def fdiff(self, argindex: int = 1) -> Expr:
        return 1 / sympy.sqrt(1 - _build_square(*self.args))


class acos(AbstractElementary):
    numeric = np.arccos

    def fdiff(self, argindex: int = 1) -> Expr:
        return -1 / sympy.sqrt(1 - _build_square(*self.args))


class atan(AbstractElementary):
    numeric = np.arctan

    def fdiff(self, argindex: int = 1) -> Expr:
        return 1 / (1 + _build_square(*self.args))


class atan2(AbstractElementary):
    numeric = np.arctan2

    def fdiff(self, argindex: int = 1) -> Expr:
        y, x = self.args
        return (x if argindex == 1 else -y) / (_build_square(x) + _build_square(y))


class sinh(AbstractElementary):
    numeric = np.sinh

    def fdiff(self, argindex: int = 1) -> Expr:
        return cosh(*self.args)


class cosh(AbstractElementary):
    numeric = np.cosh

    def fdiff(self, argindex: int = 1) -> Expr:
        return sinh(*self.args)


class tanh(AbstractElementary):
    numeric = np.tanh

    def fdiff(self, argindex: int = 1) -> Expr:
        return sech(*self.args) ** 2


class sech(AbstractElementary):
    """For the derivative of tanh: 1 − tanh² cancels in the tails, and the derivatives of 1/cosh overflow there."""

    numeric = staticmethod(lambda argument: 1 / np.cosh(argument))

    def fdiff(self, argindex: int = 1) -> Expr:
        return -self * tanh(*self.args)


class erf(AbstractElementary):
    numeric = scipy.special.erf

    def fdiff(self, argindex: int = 1) -> Expr:
        return 2 / math.sqrt(math.pi) * exp(-_build_square(*self.args))


class erfc(AbstractElementary):
    numeric = scipy.special.erfc

    def fdiff(self, argindex: int = 1) -> Expr:
        return -erf(*self.args).fdiff()


def _build_square(base: Expr) -> Expr:
    return build_power(base, sympy.Integer(2))
