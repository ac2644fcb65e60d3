"""Estimate the unknowns of a PDE from measurements, with credible intervals that include the solver's own error."""

import importlib
from typing import TYPE_CHECKING, Any

# For type checkers and editors. At run time `__getattr__` imports each name on first use, because the numerical
# stack takes a second to import, which `probpde --help` should not wait for.
if TYPE_CHECKING:
    from probpde.api.comparison import Comparison as Comparison
    from probpde.api.comparison import compare as compare
    from probpde.api.planning import Calibration as Calibration
    from probpde.api.planning import Design as Design
    from probpde.api.planning import calibrate as calibrate
    from probpde.api.planning import design as design
    from probpde.api.posterior import LogLikelihood as LogLikelihood
    from probpde.api.posterior import Posterior as Posterior
    from probpde.api.posterior import infer as infer
    from probpde.api.posterior import likelihood as likelihood
    from probpde.api.problem import Problem as Problem
    from probpde.api.problem import load as load
    from probpde.api.saved_result import SavedResult as SavedResult
    from probpde.api.saved_result import load_result as load_result
    from probpde.api.solution import Solution as Solution
    from probpde.api.solution import solve as solve
    from probpde.errors import InputError as InputError
    from probpde.errors import ProbpdeWarning as ProbpdeWarning
    from probpde.errors import SolveError as SolveError
    from probpde.errors import UnresolvedError as UnresolvedError

__version__ = "0.2.0"

_NAMES_BY_MODULE = {
    "probpde.api.comparison": ("Comparison", "compare"),
    "probpde.api.planning": ("Calibration", "Design", "calibrate", "design"),
    "probpde.api.posterior": ("LogLikelihood", "Posterior", "infer", "likelihood"),
    "probpde.api.problem": ("Problem", "load"),
    "probpde.api.saved_result": ("SavedResult", "load_result"),
    "probpde.api.solution": ("Solution", "solve"),
    "probpde.errors": ("InputError", "ProbpdeWarning", "SolveError", "UnresolvedError"),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    # Type checkers cannot evaluate this list, and would take a module-level `__getattr__` to define every name.
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'probpde' has no attribute '{name}'")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
