"""The numerical references of the `textbook` study: finite volumes with LSODA, and Fourier series with ETDRK4."""

import itertools
import warnings

import numpy as np
from scipy.integrate import ODEintWarning, odeint

# LSODA's tolerance on the coarsest grid. It falls like the spatial error, so the error estimate covers both.
COARSEST_TOLERANCE = 1e-6
MAX_STEP_COUNT = 100_000


def compute_cubic_weights(nodes, positions):
    """Return the indices of four nodes around each position and their Lagrange weights, both of shape (n, 4)."""
    indices = np.clip(np.searchsorted(nodes, positions) - 2, 0, len(nodes) - 4)[:, None] + np.arange(4)
    offsets = nodes[indices] - positions[:, None]
    offsets /= np.ptp(offsets, axis=1, keepdims=True)
    return indices, np.linalg.inv(offsets[..., None] ** np.arange(4))[:, 0]


def compute_face_means(values):
    return (values[..., 1:] + values[..., :-1]) / 2


class FiniteVolumes:
    """Vertex-centred finite volumes of second order. `dimension` is 1, 2 or 3 for a slab, a cylinder or a sphere."""

    def __init__(self, nodes, dimension=1):
        self.nodes = nodes
        self.spacings = np.diff(nodes)
        self.faces = np.r_[nodes[0], compute_face_means(nodes), nodes[-1]]
        self.areas = self.faces ** (dimension - 1)
        self.volumes = np.diff(self.faces**dimension) / dimension

    def compute_gradient(self, values):
        """Return the gradient on the interior faces."""
        return (values[..., 1:] - values[..., :-1]) / self.spacings

    def compute_accumulation(self, interior_flux, first_flux=0, last_flux=0):
        """Return minus the divergence of a flux, which is positive along the coordinate."""
        flow = np.empty((*interior_flux.shape[:-1], len(self.faces)))
        flow[..., 0] = first_flux
        flow[..., 1:-1] = interior_flux
        flow[..., -1] = last_flux
        flow *= self.areas
        return (flow[..., :-1] - flow[..., 1:]) / self.volumes

    def interpolate_values(self, values, positions):
        """Return `values[..., i, :]`, which is given on the nodes, at `positions[i]`."""
        indices, weights = compute_cubic_weights(self.nodes, positions)
        return (values[..., np.arange(len(positions))[:, None], indices] * weights).sum(axis=-1)


def integrate_states(compute_rate, initial_state, times, *, scale, refinement, breakpoints=(), is_banded=True):
    """Return the states at `times`, with shape (times, nodes) or (fields, times, nodes).

    Args:
        compute_rate: Maps a state and a time to the state's rate.
        initial_state: The state at t = 0, with shape (nodes,) or (fields, nodes).
        times: The output times, in any order.
        scale: The magnitude of the state below which its error is absolute.
        refinement: The factor by which the grid was refined.
        breakpoints: The times at which the forcing is not smooth. The integrator restarts there.
        is_banded: Whether a node's rate depends only on its neighbours.
    """
    shape = initial_state.T.shape
    bandwidth = 2 * initial_state.size // shape[0] - 1
    tolerance = COARSEST_TOLERANCE / refinement**2
    options = {"rtol": tolerance, "atol": tolerance * scale, "mxstep": MAX_STEP_COUNT}
    if is_banded:
        options |= {"ml": bandwidth, "mu": bandwidth}

    def compute_flat_rate(state, time, last_time):
        return compute_rate(state.reshape(shape).T, min(time, last_time)).T.ravel()

    edges = [0, *(time for time in breakpoints if 0 < time < times.max()), times.max()]
    output_times = np.union1d(times, edges)
    states = [initial_state.T.ravel()]
    for start, end in itertools.pairwise(edges):
        interval_times = output_times[(output_times >= start) & (output_times <= end)]
        # LSODA steps past `end`, where it must still see the forcing of this interval.
        last_time = np.nextafter(end, start)
        with warnings.catch_warnings(action="error", category=ODEintWarning):
            states.extend(odeint(compute_flat_rate, states[-1], interval_times, (last_time,), **options)[1:])
    selected_states = np.array(states)[np.searchsorted(output_times, times)].reshape(-1, *shape)
    return selected_states if initial_state.ndim == 1 else np.moveaxis(selected_states, -1, 0)


class FourierSeries:
    """A Fourier pseudo-spectral discretisation of a periodic interval."""

    def __init__(self, bounds, mode_count):
        self.nodes, spacing = np.linspace(*bounds, mode_count, endpoint=False, retstep=True)
        self.wavenumbers = 2 * np.pi * np.fft.fftfreq(mode_count, spacing)

    def integrate_coefficients(self, symbol, multiplier, compute_nonlinearity, initial_values, times, step_count):
        """Return the coefficients at `times` of û' = symbol û + multiplier FFT(nonlinearity(u)), by ETDRK4."""
        step_times, step = np.linspace(0, times.max(), step_count + 1, retstep=True)
        # Means over a circle avoid the cancellation in these functions near zero.
        z = step * symbol + np.exp(2j * np.pi * (np.arange(32)[:, None] + 0.5) / 32)
        exp_z = np.exp(z)
        half_weight = step * np.mean((np.exp(z / 2) - 1) / z, axis=0)
        first_weight = step * np.mean((exp_z * (4 - 3 * z + z**2) - 4 - z) / z**3, axis=0)
        middle_weight = step * np.mean((exp_z * (z - 2) + 2 + z) / z**3, axis=0)
        last_weight = step * np.mean((exp_z * (4 - z) - 4 - 3 * z - z**2) / z**3, axis=0)
        half_propagator = np.exp(step * symbol / 2)

        def compute_rate(coefficients):
            return multiplier * np.fft.fft(compute_nonlinearity(np.fft.ifft(coefficients)))

        history = [np.fft.fft(initial_values)]
        for _ in range(step_count):
            propagated = half_propagator * history[-1]
            first_rate = compute_rate(history[-1])
            midpoint = propagated + half_weight * first_rate
            second_rate = compute_rate(midpoint)
            third_rate = compute_rate(propagated + half_weight * second_rate)
            last_rate = compute_rate(half_propagator * midpoint + half_weight * (2 * third_rate - first_rate))
            increment = first_weight * first_rate + 2 * middle_weight * (second_rate + third_rate)
            history.append(half_propagator * propagated + increment + last_weight * last_rate)
        indices, weights = compute_cubic_weights(step_times, times)
        return np.einsum("ij,ijk->ik", weights, np.array(history)[indices])

    def evaluate_at(self, coefficients, positions):
        """Return the series with `coefficients[i]` at `positions[i]`."""
        return np.mean(coefficients * np.exp(1j * np.outer(positions - self.nodes[0], self.wavenumbers)), axis=1)
