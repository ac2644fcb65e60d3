"""The list of engines, and selection among more than two of them."""

from dataclasses import dataclass, replace

import pytest
from helpers import SQUARE, build_problem

from probpde.errors import FailureCode, InputError, SolveError
from probpde.solvers import engines
from probpde.solvers.engines import Engine, GlobalEngine, LocalEngine, select_engines
from probpde.solvers.selection import EngineSelector

CUBE = {**SQUARE, "z": [0, 1]}
PLATE = {**SQUARE, "t": [0, 1]}
HEATING = {"t = 0": "u = 0", "boundary": "u = t"}


def build_system(*arguments, **keys):
    return build_problem(*arguments, **keys)._inverse_problem.systems[0]


@dataclass
class FailingEngine(Engine):
    name: str
    call_count: int = 0

    def is_applicable(self, pde_system):
        return True

    def validate_settings(self, pde_system):
        pass

    def create_solver(self, pde_system, values, options):
        self.call_count += 1
        raise SolveError(f"{self.name} failed")


class WrongEquationEngine(LocalEngine):
    """Solves another equation, which only a cross-check can detect."""

    def create_solver(self, pde_system, values, options):
        wrong_system = replace(pde_system, equations=build_system("-u_xx = 2*exp(x)").equations)
        return GlobalEngine().create_solver(wrong_system, values, options)


@pytest.mark.parametrize(
    ("arguments", "settings", "expected"),
    [
        (("u_xx = 1",), {}, ["global", "local"]),
        (("u_xx = 1",), {"engine": "local"}, ["local"]),
        (("u_xx = 1",), {"kernel": "matern72"}, ["global"]),
        (("u_xx = 1",), {"kernel": "natural"}, ["natural"]),
        (("u_xx = step(x - 0.3)",), {}, ["local"]),
        (("u_xx = step(x - 0.3)",), {"engine": "global"}, ["global"]),
        (("laplace(u) = 1", "u = 0", SQUARE), {"points": 3000}, ["local"]),
        (("u_t = u_xx", {"t = 0": "u = 0", "boundary": "u = t"}, {"x": [0, 1], "t": [0, 1]}), {}, ["transient"]),
        (("u_xx = 1",), {"engine": "galerkin"}, ["galerkin"]),
        (("laplace(u) = 1", "u = 0", SQUARE), {}, ["global", "local"]),
        (("div(where(x < 0.3, 1, 5)*grad(u)) = 1", "u = 0", SQUARE), {}, ["galerkin", "local"]),
        (("u_t = laplace(u)", HEATING, PLATE), {}, ["galerkin", "transient"]),
        (("u_t = laplace(u)", HEATING, PLATE), {"engine": "local"}, ["transient"]),
        (("u_t = laplace(u)", HEATING, PLATE), {"points": 500}, ["transient"]),
        (("u_tt = laplace(u)", {**HEATING, "t = 0": ["u = 0", "u_t = 1"]}, PLATE), {}, ["transient"]),
        (("laplace(u) = 1", "u = 0", CUBE), {}, ["galerkin", "global", "local"]),
        (("laplace(u) = 1", "u = 0", CUBE), {"kernel": "matern72"}, ["global"]),
        (("laplace(u) = 1", "u = 0", CUBE), {"points": 500}, ["global", "local"]),
    ],
)
def test_select_engines_follows_the_system_and_its_settings(arguments, settings, expected):
    assert [engine.name for engine in select_engines(build_system(*arguments, solver=settings))] == expected


def test_scalar_selects_the_galerkin_engine_in_two_dimensions():
    pde_system = build_system(["laplace(u) = s", "integral(u) = 1"], "u = 0", SQUARE, scalars=["s"])
    assert [engine.name for engine in select_engines(pde_system)] == ["galerkin", "local"]


def test_point_source_selects_the_galerkin_engine_only_for_inference():
    pde_system = build_system("-laplace(u) = delta(x - 0.4, y - 0.5, z - 0.5)", "u = 0", CUBE)
    assert EngineSelector(pde_system, {}, str, for_inference=True).engines[0].name == "galerkin"
    assert [engine.name for engine in EngineSelector(pde_system, {}, str).engines] == ["global", "local"]


def test_system_without_a_weak_form_selects_collocation_or_is_refused():
    arguments = "laplace(u) = 1", {"x = 0": "u_xx = u", "boundary": "u = 0"}, CUBE
    assert [engine.name for engine in select_engines(build_system(*arguments))] == ["global", "local"]
    with pytest.raises(InputError, match="the Galerkin engine cannot solve this"):
        select_engines(build_system(*arguments, solver={"engine": "galerkin"}))


def test_selector_falls_back_to_a_third_engine(monkeypatch):
    pde_system = build_system("-u_xx = exp(x)")
    failing_engines = [FailingEngine("first"), FailingEngine("second")]
    monkeypatch.setattr(engines, "ENGINES", [*failing_engines, LocalEngine()])
    level = EngineSelector(pde_system, {}, str).refine_to_tolerance(1e-3)
    assert level.meets_tolerance(1e-3)
    assert level.solver.description["engine"] == "local"
    assert [engine.call_count for engine in failing_engines] == [1, 1]


def test_selector_cross_checks_against_a_third_engine(monkeypatch):
    pde_system = build_system("-u_xx = exp(x)")
    monkeypatch.setattr(engines, "ENGINES", [WrongEquationEngine(), FailingEngine("second"), LocalEngine()])
    assert (
        EngineSelector(pde_system, {}, str).refine_to_tolerance(1e-3).field.failure.code == FailureCode.ENGINE_MISMATCH
    )
