"""Five fits as a careful user would write them today, with emcee. Prints the posterior as JSON.

    python benchmarks/speed_emcee.py NAME DATA.npz [PROCESSES]

Each grid and tolerance is about the coarsest that keeps the estimates within 0.4 sd of their limit. What
does not depend on the parameters is computed once, an unknown noise is integrated out, the walkers start at the mode
and use `DEMove`, and sampling stops as soon as there are 1000 effective draws.
"""

import contextlib
import json
import multiprocessing
import sys
from collections.abc import Callable
from typing import NamedTuple

import emcee
import numpy as np
import scipy.optimize
from scipy.integrate import odeint


class Fit(NamedTuple):
    predict: Callable
    """Maps theta, the parameters on the scale that is sampled, to the predicted measurements."""
    initial_theta: dict
    to_parameters: Callable = np.exp
    noise: float | None = None
    compute_prior_residuals: Callable = lambda theta: []
    """Residuals of any Gaussian priors. The other priors are flat, and their bounds are far from the posterior."""


def build_reaction_fit(points, tables, cell_count=6):
    """Quadratic finite elements."""
    import skfem
    from skfem.helpers import dot, grad

    lines = np.linspace(0, 1, cell_count + 1)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(lines, lines), skfem.ElementTriP2())
    diffusion = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)))
    mass = skfem.BilinearForm(lambda u, v, w: u * v).assemble(basis)
    source = skfem.LinearForm(lambda v, w: 10 * np.exp(-8 * ((w.x[0] - 0.4) ** 2 + (w.x[1] - 0.6) ** 2)) * v)
    rhs = source.assemble(basis)
    boundary_dofs = basis.get_dofs()
    probes = basis.probes(points.T).tocsr()
    x = basis.global_coordinates()[0]

    def predict_measurements(theta):
        matrix = diffusion.assemble(basis, k=np.exp(theta[0] + theta[1] * x)) + np.exp(theta[2]) * mass
        return probes @ skfem.solve(*skfem.condense(matrix, rhs, D=boundary_dofs))

    def to_parameters(theta):
        return [*theta[:2], np.exp(theta[2])]

    return Fit(predict_measurements, {"a": 0, "b": 0, "c": 1}, to_parameters, 0.001, lambda theta: theta - [0, 0, 1])


def build_interpolator(nodes, positions, times):
    """Return the output times of the integration, and the cubic interpolation of its states to the measurements."""
    output_times, time_indices = np.unique(np.r_[0, times], return_inverse=True)
    first_neighbours = np.clip(np.searchsorted(nodes, positions) - 2, 0, len(nodes) - 4)
    neighbours = first_neighbours[:, None] + np.arange(4)
    offsets = (nodes[neighbours] - positions[:, None]) / np.ptp(nodes)
    weights = np.linalg.inv(offsets[..., None] ** np.arange(4))[:, 0]
    return output_times, lambda states: (states[time_indices[1:, None], neighbours] * weights).sum(axis=1)


def _integrate_tridiagonal(lower, diagonal, upper, source, times, tolerance):
    """Integrate from a zero state with LSODA, given the banded Jacobian."""
    bands = np.array([np.r_[0, upper], diagonal, np.r_[lower, 0]])

    def compute_rate(y, t):
        rate = diagonal * y + source
        rate[1:] += lower * y[:-1]
        rate[:-1] += upper * y[1:]
        return rate

    options = {"ml": 1, "mu": 1, "rtol": tolerance, "atol": tolerance, "mxstep": 5000}
    return odeint(compute_rate, np.zeros(len(diagonal)), times, Dfun=lambda y, t: bands, **options)


def build_pumping_fit(points, tables, cell_count=30, tolerance=1e-3):
    """Finite volumes, uniform in log r."""
    edges = np.linspace(np.log(0.2), np.log(2e4), cell_count + 1)
    nodes = (edges[1:] + edges[:-1]) / 2
    step = edges[1] - edges[0]
    times, interpolate = build_interpolator(nodes, np.log(points[:, 0]), points[:, 1])
    rates = np.exp(-2 * nodes) / step**2
    source = np.eye(cell_count)[0] * -788 / (2 * np.pi * 7) * step
    diagonal = -rates * np.r_[1, np.full(cell_count - 2, 2), 3]

    def predict_measurements(theta):
        k, storage = np.exp(theta)
        bands = (k / storage * band for band in (rates[1:], diagonal, rates[:-1]))
        return interpolate(_integrate_tridiagonal(*bands, source * rates / storage, times, tolerance))

    return Fit(predict_measurements, {"k": np.log(30), "Ss": np.log(3e-5)})


def build_tracer_fit(points, tables, cell_count=400, tolerance=1e-5):
    """Finite volumes with central fluxes."""
    step = 30 / cell_count
    times, interpolate = build_interpolator((np.arange(cell_count) + 0.5) * step, *points.T)
    ones = np.ones(cell_count - 1)

    def predict_measurements(theta):
        v, dispersion = np.exp(theta) / [step, step**2]
        lower = (dispersion + v / 2) * ones
        upper = (dispersion - v / 2) * ones
        diagonal = -np.r_[lower, v] - np.r_[0, upper]
        return interpolate(_integrate_tridiagonal(lower, diagonal, upper, np.r_[v, 0 * ones], times, tolerance))

    return Fit(predict_measurements, {"v": np.log(2.2), "D": np.log(0.3)})


def build_cells_fit(points, tables, node_count=75, tolerance=1e-3):
    """Finite differences on the measured positions and their midpoints."""
    nodes, step = np.linspace(25, 1875, node_count, retstep=True)
    times, interpolate = build_interpolator(nodes, *points.T)
    initial_state = np.interp(nodes, *tables["first"]) / 1.7e-3
    left = np.r_[1, : node_count - 1]
    right = np.r_[1:node_count, node_count - 2]

    def compute_rate(u, t, motility, growth):
        return motility * (u[left] + u[right] - 2 * u) + growth * u * (1 - u)

    def predict_measurements(theta):
        arguments = tuple(np.exp(theta) / [step**2, 1])
        states = odeint(compute_rate, initial_state, times, arguments, ml=1, mu=1, rtol=tolerance, atol=tolerance)
        return 1.7e-3 * interpolate(states)

    return Fit(predict_measurements, {"D": np.log(300), "lambda": np.log(0.03)})


def build_streambed_fit(points, tables, node_count=57):
    """Finite differences. `lsim` is exact between the logged times, and far faster there than an integrator."""
    from scipy.signal import lsim

    nodes, step = np.linspace(0, 0.4, node_count, retstep=True)
    times, interpolate = build_interpolator(nodes[1:-1], *points.T)
    boundary_values = np.column_stack([np.interp(times, *tables[name]) for name in ("river", "bottom")])
    initial_state = np.interp(nodes[1:-1], *tables["first"])
    output_matrix = np.eye(1, node_count - 2)
    lower, diagonal, upper = (np.eye(node_count - 2, node_count, k) for k in range(3))

    def predict_measurements(theta):
        diffusion = np.exp(theta[0]) * (lower - 2 * diagonal + upper) / step**2
        advection = 1e-6 * theta[1] * (upper - lower) / (2 * step)
        operator = diffusion - advection
        state_space = (operator[:, 1:-1], operator[:, [0, -1]], output_matrix, np.zeros((1, 2)))
        _, _, states = lsim(state_space, boundary_values, times, initial_state)
        return interpolate(states)

    def to_parameters(theta):
        return np.exp(theta[0]), 1e-6 * theta[1]

    initial_theta = {"kappa": np.log(1e-6), "v": 0.0}
    return Fit(predict_measurements, initial_theta, to_parameters, compute_prior_residuals=lambda theta: theta[1:] / 10)


FITS = {
    "reaction": build_reaction_fit,
    "pumping": build_pumping_fit,
    "tracer": build_tracer_fit,
    "cells": build_cells_fit,
    "streambed": build_streambed_fit,
}


def load_fit(name, path, fits=FITS):
    """Set the module's fit and measurements, and return the fit. This also initialises each worker process."""
    global _fit, _measurements
    with np.load(path) as data:
        _fit = fits[name](data["points"], dict(data))
        _measurements = data["measurements"]
    return _fit


def compute_log_density(theta):
    squares = np.sum((_fit.predict(theta) - _measurements) ** 2)
    misfit = squares / _fit.noise**2 if _fit.noise else len(_measurements) * np.log(squares)
    return -0.5 * (misfit + np.sum(np.square(_fit.compute_prior_residuals(theta))))


def fit_laplace():
    """Return the mode and the covariance of the Laplace approximation."""
    start = np.array(list(_fit.initial_theta.values()), dtype=float)
    noise = _fit.noise or _measurements.std() / 30

    def compute_residuals(shift):
        theta = start + shift - 1
        return np.r_[(_fit.predict(theta) - _measurements) / noise, _fit.compute_prior_residuals(theta)]

    optimum = scipy.optimize.least_squares(compute_residuals, np.ones(len(start)), diff_step=3e-3)
    variance = 1 if _fit.noise else np.mean(optimum.fun**2)
    return start + optimum.x - 1, variance * np.linalg.inv(optimum.jac.T @ optimum.jac)


def run_sampler(log_density, mode, covariance, pool=None):
    """Sample from a start at the Laplace approximation. Return the sampler and its effective sample size."""
    walkers = np.random.default_rng(0).multivariate_normal(mode, covariance, 4 * len(mode))
    sampler = emcee.EnsembleSampler(*walkers.shape, log_density, pool, moves=emcee.moves.DEMove())
    state = emcee.State(walkers, random_state=np.random.RandomState(0).get_state())
    ess = 0
    while ess < 1000:
        state = sampler.run_mcmc(state, 50)
        ess = len(walkers) * sampler.iteration / sampler.get_autocorr_time(tol=0).max()
    return sampler, ess


def main(name, path, process_count="1"):
    load_fit(name, path)
    mode, covariance = fit_laplace()
    if process_count == "1":
        pool_context = contextlib.nullcontext()
    else:
        pool_context = multiprocessing.Pool(int(process_count), load_fit, (name, path))
    with pool_context as pool:
        sampler, ess = run_sampler(compute_log_density, mode, covariance, pool)
    parameter_draws = _fit.to_parameters(sampler.get_chain(flat=True).T)
    estimates = {
        parameter: {"mean": draws.mean(), "sd": draws.std(), "ess": ess}
        for parameter, draws in zip(_fit.initial_theta, parameter_draws, strict=True)
    }
    print(json.dumps(estimates))


if __name__ == "__main__":
    main(*sys.argv[1:])
