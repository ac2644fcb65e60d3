"""Five nonlinear or stiff fits by finite volumes and LSODA under emcee. Prints the estimated CPU time as JSON.

    OMP_NUM_THREADS=1 python benchmarks/speed_textbook_emcee.py NAME DATA.npz

The grids, the tolerances and the sampler are chosen as in `speed_emcee.py`. A whole run takes minutes, so its time is
extrapolated. The search for the mode is run in full. The sampler then counts its evaluations on the Laplace
approximation, where it mixes at its best, and the solve is timed at some of its draws.
"""

import json
import sys
import time

import numpy as np
import speed_emcee
from scipy.integrate import odeint
from speed_emcee import Fit, build_interpolator

TIMED_SOLVE_COUNT = 100


def integrate_banded(compute_rate, initial_state, times, tolerance, arguments=(), **options):
    """Integrate a state of order 1 with LSODA and a tridiagonal Jacobian."""
    options |= {"ml": 1, "mu": 1, "rtol": tolerance, "atol": tolerance, "mxstep": 5000}
    return odeint(compute_rate, initial_state, times, arguments, **options)


def build_langmuir_fit(points, tables, cell_count=260, tolerance=1e-3):
    """Central fluxes. The state is the total concentration, so the shock moves at the right speed."""
    velocity, feed, pulse_end = 7.5, 8, 0.8
    step = 15 / cell_count
    later_times = np.r_[pulse_end, points[:, 1]]
    flux = np.empty(cell_count + 1)

    def predict_measurements(theta):
        henry, affinity, dispersion = np.exp(theta)
        upstream_weight = (velocity / 2 + dispersion / step) / step
        downstream_weight = (velocity / 2 - dispersion / step) / step

        def to_concentration(total):
            scaled_total = affinity * total
            half_coefficient = (1 + 0.6 * henry - scaled_total) / 2
            return total / (half_coefficient + np.sqrt(half_coefficient**2 + scaled_total))

        def compute_rate(total, t):
            c = to_concentration(total)
            flux[1:-1] = upstream_weight * c[:-1] + downstream_weight * c[1:]
            flux[-1] = velocity / step * c[-1]
            return flux[:-1] - flux[1:]

        flux[0] = velocity / step * feed
        loaded = integrate_banded(compute_rate, np.zeros(cell_count), [0, pulse_end], tolerance)[-1]
        flux[0] = 0
        return to_concentration(integrate_banded(compute_rate, loaded, later_times, tolerance)[1:, -1])

    return Fit(predict_measurements, {"H": np.log(4), "b": np.log(0.1), "D": np.log(0.5)}, noise=0.05)


def build_voltammogram_fit(points, tables, cell_count=55, tolerance=1e-4):
    """An expanding grid and an exact Jacobian. The two species diffuse alike, so only one is solved for."""
    nodes = 0.08 * np.sinh(np.linspace(0, 5, cell_count + 1)) / np.sinh(5)
    spacings = np.diff(nodes)
    volumes = (spacings + np.r_[0, spacings[:-1]]) / 2
    # The unknown is the reduced fraction, which is zero at the last node.
    lower, upper = 1 / (spacings[:-1] * volumes[1:]), 1 / (spacings * volumes)
    unit_bands = np.array([np.r_[0, upper[:-1]], -upper - np.r_[0, lower], np.r_[lower, 0]])
    unit_matrix = np.diag(unit_bands[1]) + np.diag(upper[:-1], 1) + np.diag(lower, -1)
    times = np.r_[0, points[:, 1]]
    gradient_weights = np.linalg.inv(np.vander(nodes[:3], increasing=True))[1]

    def predict_measurements(theta):
        diffusivity, k0, alpha = to_parameters(theta)
        matrix = diffusivity * unit_matrix

        def compute_rate_constants(t):
            potential = (0.2 * abs(t - 4) - 0.4) / 0.025693
            forward = k0 * np.exp(-alpha * potential)
            return forward, forward * (1 + np.exp(potential))

        def compute_rate(reduced, t):
            forward, total = compute_rate_constants(t)
            rate = matrix @ reduced
            rate[0] += (forward - total * reduced[0]) / volumes[0]
            return rate

        def compute_jacobian(reduced, t):
            bands = diffusivity * unit_bands
            bands[1, 0] -= compute_rate_constants(t)[1] / volumes[0]
            return bands

        states = integrate_banded(compute_rate, np.zeros(cell_count), times, tolerance, Dfun=compute_jacobian)[1:]
        # The diffusive flux, since the kinetic one cancels far from the formal potential.
        return -96485 * 0.0314 * 2 * diffusivity * states[:, :3] @ gradient_weights

    def to_parameters(theta):
        return np.exp(theta[0]), np.exp(theta[1]), theta[2]

    initial_theta = {"D": np.log(1e-5), "k0": np.log(1e-2), "alpha": 0.5}
    return Fit(predict_measurements, initial_theta, to_parameters, 0.2)


def build_melting_fit(points, tables, cell_count=3, tolerance=1e-3):
    """Cells that stretch with the melt layer. The front couples them all, and they are few, so the Jacobian is full."""
    capacity, latent, difference = 770 * 2200, 770 * 2.4e5, 35
    faces = np.linspace(0, 1, cell_count + 1)
    times = np.r_[0, points[:, 1]]
    flux = np.empty(cell_count + 1)

    def compute_rate(state, t, k, htc):
        # The state is each cell's sensible heat and the front's position, scaled to be of order 1.
        width = 0.01 * state[-1] / cell_count
        u = state[:-1] / state[-1]
        flux[0] = (1 - u[0]) / (1 / htc + width / (2 * k))
        flux[-1] = 2 * k * u[-1] / width
        speed = flux[-1] * difference / latent
        flux[1:-1] = k / width * (u[:-1] - u[1:]) - capacity * speed / 2 * faces[1:-1] * (u[:-1] + u[1:])
        return np.append((flux[:-1] - flux[1:]) * (cell_count / capacity), speed) / 0.01

    def predict_measurements(theta):
        initial_state = np.r_[np.zeros(cell_count), 0.01]
        options = {"rtol": tolerance, "atol": tolerance / 10, "mxstep": 5000}
        return 0.01 * odeint(compute_rate, initial_state, times, tuple(np.exp(theta)), **options)[1:, -1]

    return Fit(predict_measurements, {"k": np.log(0.2), "htc": np.log(100)}, noise=1e-4)


def build_knots_fit(points, tables, cell_count=16, tolerance=1e-5):
    """The conductivity is taken at each face's mean temperature."""
    nodes, step = np.linspace(0, 0.04, cell_count + 1, retstep=True)
    times, interpolate = build_interpolator(nodes, *points.T)
    # The state is (T - 20)/900.
    doubled_knots = 2 * np.linspace(0, 1, 4)
    inverse_volumes = np.r_[0, np.ones(cell_count - 1), 2] / (1.6e6 * step**2)
    flux = np.zeros(cell_count + 2)

    def compute_rate(u, t, conductivities):
        flux[1:-1] = np.interp(u[:-1] + u[1:], doubled_knots, conductivities) * (u[:-1] - u[1:])
        rate = (flux[:-1] - flux[1:]) * inverse_volumes
        rate[0] = np.exp(-t / 600) / 600
        return rate

    def predict_measurements(theta):
        states = integrate_banded(compute_rate, np.zeros(cell_count + 1), times, tolerance, (np.exp(theta),))
        return 20 + 900 * interpolate(states)

    initial_theta = dict.fromkeys(["k0", "k1", "k2", "k3"], 0.0)
    return Fit(predict_measurements, initial_theta, noise=2, compute_prior_residuals=lambda theta: theta / 0.7)


def build_infiltration_fit(points, tables, cell_count=60, tolerance=1e-4):
    """The diffusivity form in the effective saturation, which needs far fewer cells than a gradient of the head."""
    step = 50 / cell_count
    times, interpolate = build_interpolator((np.arange(cell_count) + 0.5) * step, *points.T)
    flux = np.full(cell_count + 1, 0.6)

    def compute_rate(saturation, t, alpha, n, saturated_conductivity):
        m = 1 - 1 / n
        face_saturation = np.minimum((saturation[1:] + saturation[:-1]) / 2, 1 - 1e-9)
        power = face_saturation ** (1 / m)
        drained = 1 - power
        conductivity = saturated_conductivity * np.sqrt(face_saturation) * (1 - drained**m) ** 2
        head_derivative = (drained / power) ** (1 / n) / (drained * face_saturation * (alpha * (n - 1) * step))
        flux[1:-1] = conductivity * (1 + head_derivative * (saturation[:-1] - saturation[1:]))
        flux[-1] = conductivity[-1]
        return (flux[:-1] - flux[1:]) / (0.35 * step)

    def predict_measurements(theta):
        alpha, n, _ = parameters = to_parameters(theta)
        initial_state = np.full(cell_count, (1 + (150 * alpha) ** n) ** (1 / n - 1))
        return 0.06 + 0.35 * interpolate(integrate_banded(compute_rate, initial_state, times, tolerance, parameters))

    def to_parameters(theta):
        return np.exp(theta[0]), theta[1], np.exp(theta[2])

    return Fit(predict_measurements, {"alpha": np.log(0.04), "n": 1.7, "Ks": np.log(4)}, to_parameters, 0.004)


FITS = {
    "langmuir": build_langmuir_fit,
    "voltammogram": build_voltammogram_fit,
    "melting": build_melting_fit,
    "knots": build_knots_fit,
    "infiltration": build_infiltration_fit,
}


def estimate_fit(name, path):
    fit = speed_emcee.load_fit(name, path, FITS)
    mode, covariance = speed_emcee.fit_laplace()
    startup_seconds = time.process_time()
    precision = np.linalg.inv(covariance)
    sampler, ess = speed_emcee.run_sampler(lambda x: -(x - mode) @ precision @ (x - mode) / 2, mode, covariance)
    sampler_seconds = time.process_time() - startup_seconds
    draws = sampler.get_chain(flat=True)
    start = time.process_time()
    for theta in np.random.default_rng(0).choice(draws, TIMED_SOLVE_COUNT):
        speed_emcee.compute_log_density(theta)
    solve_seconds = (time.process_time() - start) / TIMED_SOLVE_COUNT
    return {
        "startup_seconds": startup_seconds,
        "solve_seconds": solve_seconds,
        "seconds_per_effective_draw": (sampler_seconds + len(draws) * solve_seconds) / ess,
        "means": dict(zip(fit.initial_theta, np.mean(fit.to_parameters(draws.T), axis=1).tolist(), strict=True)),
    }


if __name__ == "__main__":
    print(json.dumps(estimate_fit(*sys.argv[1:])))
