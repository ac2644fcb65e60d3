"""Estimate the CPU time of a fit by emcee on a peer script's elements, with a full solve for each evaluation.

    OMP_NUM_THREADS=1 NGS_NUM_THREADS=1 python benchmarks/speed_parts_emcee.py PEER_SCRIPT CASE_DIRECTORY OUT.json

The mesh and the matrices are the peer's own, assembled once. The sampler is that of `speed_emcee.py`. It runs on the
peer's reduced basis to count the evaluations, and the full solve is timed at a few dozen of its draws.

The peer's `MODELS` maps a case's name to a tuple: a function of the mesh size and the order that returns the model,
the true parameters, the medians of the log-normal priors, the noise sd, and the mesh size and order.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import scipy.optimize
from speed_emcee import run_sampler

_TIMED_SOLVE_COUNT = 36
# As in `speed_emcee.py`, the time step is the longest that moves no estimate by more than this many sd.
_MAX_SHIFT = 0.4
_SUBSTEP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# The diagonal coefficient of Alexander's L-stable SDIRK method of order 2.
_SDIRK_GAMMA = 1 - np.sqrt(0.5)


class FullSolver:
    """Predicts the measurements with one numerical factorisation. The ordering and the symbolic one are reused."""

    def __init__(self, model, substep_count):
        """`substep_count` is the number of time steps between two of the model's equally spaced `times`."""
        self.model = model
        self.substep_count = substep_count
        self.matrix = model.matrices[0].CreateMatrix()
        self.inverse = None

    def factorise_matrix(self, parameters, mass_coefficient):
        entries = self.matrix.AsVector().FV().NumPy()
        entries[:] = mass_coefficient * self.model.mass.AsVector().FV().NumPy() if mass_coefficient else 0
        for coefficient, matrix in zip(self.model.get_coefficients(*parameters), self.model.matrices, strict=True):
            entries += coefficient * matrix.AsVector().FV().NumPy()
        if self.inverse is None:
            self.inverse = self.matrix.Inverse(self.model.space.FreeDofs(), inverse="sparsecholesky")
        else:
            self.inverse.Update()

    def predict_measurements(self, parameters):
        model = self.model
        if model.times is None:
            self.factorise_matrix(parameters, 0)
            return model.read_sensors((self.inverse * model.load).Evaluate())
        mass_coefficient = float(self.substep_count / (_SDIRK_GAMMA * model.times[0]))
        extrapolation = float((1 - _SDIRK_GAMMA) / _SDIRK_GAMMA)
        self.factorise_matrix(parameters, mass_coefficient)
        state, stage, rhs = (model.load.CreateVector() for _ in range(3))
        state[:] = 0
        outputs = []
        for _ in model.times:
            for _ in range(self.substep_count):
                rhs.data = model.load + mass_coefficient * (model.mass * state)
                stage.data = self.inverse * rhs
                stage.data = extrapolation * stage + (1 - extrapolation) * state
                rhs.data = model.load + mass_coefficient * (model.mass * stage)
                state.data = self.inverse * rhs
            outputs.append(model.read_sensors(state))
        return np.ravel(outputs, order="F")


def select_full_solver(model, parameters, compute_shift):
    """Return the cheapest solver whose predictions at `parameters` are accurate enough, and their shift in sd."""
    for substep_count in _SUBSTEP_COUNTS:
        solver = FullSolver(model, substep_count)
        shift = compute_shift(solver.predict_measurements(parameters))
        if shift < _MAX_SHIFT:
            return solver, shift
    raise SystemExit(f"the full solve and the reduced basis differ by {shift:.2f} sd; the limit is {_MAX_SHIFT}")


def estimate_fit(peer_script, case_directory):
    build_model, _, medians, noise, mesh_settings = runpy.run_path(peer_script)["MODELS"][case_directory.name]
    model = build_model(*mesh_settings)
    measurements = np.loadtxt(case_directory / "readings.csv", delimiter=",", skiprows=1)[:, -1]
    setup_seconds = time.process_time()
    evaluation_count = 0
    surrogate_seconds = 0

    def compute_residuals(theta):
        nonlocal evaluation_count, surrogate_seconds
        start = time.process_time()
        predictions = predict_reduced(medians * np.exp(theta))
        surrogate_seconds += time.process_time() - start
        evaluation_count += 1
        return np.concatenate([(predictions - measurements) / noise, theta])

    predict_reduced = model.reduce(medians)
    optimum = scipy.optimize.least_squares(compute_residuals, np.zeros(len(medians)), xtol=1e-5, ftol=1e-5)
    covariance = np.linalg.inv(optimum.jac.T @ optimum.jac)
    mode = medians * np.exp(optimum.x)
    predict_reduced = model.reduce(mode)
    start = time.process_time()
    sampler, ess = run_sampler(lambda theta: -np.sum(compute_residuals(theta) ** 2) / 2, optimum.x, covariance)
    sampler_seconds = time.process_time() - start - surrogate_seconds

    def compute_shift(predictions):
        gradient = (predictions - predict_reduced(mode)) / noise @ optimum.jac[: len(measurements)]
        return np.max(np.abs(covariance @ gradient) / np.sqrt(np.diag(covariance)))

    solver, shift = select_full_solver(model, mode, compute_shift)
    draws = medians * np.exp(sampler.get_chain(flat=True))
    start = time.process_time()
    for parameters in np.random.default_rng(0).choice(draws, _TIMED_SOLVE_COUNT):
        solver.predict_measurements(parameters)
    solve_seconds = (time.process_time() - start) / _TIMED_SOLVE_COUNT
    return {
        "seconds": setup_seconds + sampler_seconds + evaluation_count * solve_seconds,
        "unknown_count": model.space.ndof,
        "evaluation_count": evaluation_count,
        "solve_seconds": solve_seconds,
        "timed_solve_count": _TIMED_SOLVE_COUNT,
        "ess": ess,
        "surrogate_shift": shift,
        "means": draws.mean(axis=0).tolist(),
    }


if __name__ == "__main__":
    peer_script, case_directory, output_path = sys.argv[1:]
    Path(output_path).write_text(json.dumps(estimate_fit(peer_script, Path(case_directory))))
