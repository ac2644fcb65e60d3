"""The full solve and the targets of the speed benchmark for parts."""

from types import SimpleNamespace

import numpy as np
import pytest
import speed_parts
from speed_parts_emcee import FullSolver

POSITIONS = np.array([0.3, 0.5])


def build_rod_model(times):
    """u_t = k u_xx + sin(pi x) with zero ends, in the form of a peer script's model."""
    ngsolve = pytest.importorskip("ngsolve")
    from ngsolve.meshes import Make1DMesh

    mesh = Make1DMesh(8)
    space = ngsolve.H1(mesh, order=4, dirichlet="left|right")
    u, v = space.TnT()

    def read_sensors(vector):
        solution = ngsolve.GridFunction(space)
        solution.vec.data = vector
        return np.array([solution(mesh(x)) for x in POSITIONS])

    return SimpleNamespace(
        space=space,
        matrices=[ngsolve.BilinearForm(ngsolve.grad(u) * ngsolve.grad(v) * ngsolve.dx).Assemble().mat],
        mass=ngsolve.BilinearForm(u * v * ngsolve.dx).Assemble().mat,
        load=ngsolve.LinearForm(ngsolve.sin(np.pi * ngsolve.x) * v * ngsolve.dx).Assemble().vec,
        get_coefficients=lambda k: (k,),
        read_sensors=read_sensors,
        times=times,
    )


@pytest.mark.parametrize("times", [None, np.array([0.1, 0.2, 0.3])], ids=["steady", "transient"])
def test_full_solver_matches_closed_form_after_refactorisation(times):
    solver = FullSolver(build_rod_model(times), substep_count=16)
    for k in (1.0, 0.4):
        rate = k * np.pi**2
        growth = 1 if times is None else -np.expm1(-rate * times)
        expected = np.outer(np.sin(np.pi * POSITIONS) / rate, growth).ravel()
        assert solver.predict_measurements([k]) == pytest.approx(expected, rel=2e-4)


def test_report_applies_each_target(capsys):
    emcee = {"seconds": 100, "ess": 1000, "solve_seconds": 0.01, "surrogate_shift": 0}
    emcee |= {"evaluation_count": 9000, "timed_solve_count": 36, "unknown_count": 2000}
    comparison = speed_parts.Comparison("part", 4, 1.5, emcee, 300, 0.1)
    assert speed_parts.print_report([comparison])
    assert "extrapolated" in capsys.readouterr().out
    for changes in ({"peer_seconds": 0.9}, {"seconds": 5.5}, {"failure": "exit status 3"}):
        assert not speed_parts.print_report([comparison._replace(**changes)])
        assert capsys.readouterr().out.count("FAIL") == 1
