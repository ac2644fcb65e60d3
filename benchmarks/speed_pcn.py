"""The unknown conductivity of the `darcy` problem, by CUQIpy's pCN on scikit-fem. Prints the posterior as JSON.

    python benchmarks/speed_pcn.py DATA.npz

The unknowns are the prior's Karhunen-Loève modes. The chain starts at the MAP point, tunes its step, and takes
40,000 steps, which alone are timed. That is too few for it to mix, and an unmixed chain overstates its effective draws,
so the comparison favours it.
"""

import json
import sys
import time

import numpy as np
import scipy.optimize
import skfem
from scipy.spatial.distance import cdist
from skfem.helpers import dot, grad

NOISE = 0.005
PREDICTION_POINTS = np.array([[0.3, 0.3], [0.7, 0.4], [0.5, 0.8], [0.15, 0.65]])


def compute_prior_modes(points, count):
    """Return a column for each mode of the Matérn 5/2 prior, at `points`, by Nyström's method."""

    def compute_covariance(first, second):
        z = np.sqrt(5) * cdist(first, second) / 0.4
        return 0.25 * (1 + z + z**2 / 3) * np.exp(-z)

    grid = (np.mgrid[:20, :20].reshape(2, -1).T + 0.5) / 20
    eigenvalues, eigenvectors = np.linalg.eigh(compute_covariance(grid, grid))
    return compute_covariance(points, grid) @ (eigenvectors[:, -count:] / np.sqrt(eigenvalues[-count:]))


def build_forward_model(sensors, cell_count=8, mode_count=100):
    """Return the map from mode weights to values at `sensors`, by quadratic finite elements."""
    lines = np.linspace(0, 1, cell_count + 1)
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(lines, lines), skfem.ElementQuad2())
    diffusion = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)))
    points = basis.global_coordinates()
    rhs = skfem.LinearForm(lambda v, w: 10 * v).assemble(basis)
    boundary_dofs = basis.get_dofs()
    probes = basis.probes(sensors.T).tocsr()
    modes = compute_prior_modes(np.reshape(points, (2, -1)).T, mode_count)

    def predict_measurements(weights):
        matrix = diffusion.assemble(basis, k=np.exp(modes @ weights).reshape(points.shape[1:]))
        return probes @ skfem.solve(*skfem.condense(matrix, rhs, D=boundary_dofs))

    return predict_measurements


def main(path, mode_count=100):
    import cuqi
    import emcee

    with np.load(path) as data:
        predict_measurements = build_forward_model(data["points"], mode_count=mode_count)
        measurements = data["measurements"]

    def compute_residuals(weights):
        return np.r_[(predict_measurements(weights) - measurements) / NOISE, weights]

    optimum = scipy.optimize.least_squares(compute_residuals, np.zeros(mode_count), ftol=1e-3)
    np.random.seed(0)  # noqa: NPY002  CUQIpy draws from the global generator.
    weights = cuqi.distribution.Gaussian(np.zeros(mode_count), 1, name="weights")
    model = cuqi.model.Model(predict_measurements, range_geometry=len(measurements), domain_geometry=mode_count)
    y = cuqi.distribution.Gaussian(model(weights), NOISE**2, name="y")
    posterior = cuqi.distribution.JointDistribution(weights, y)(y=measurements)
    sampler = cuqi.sampler.PCN(posterior, scale=0.02, initial_point=optimum.x)
    warm_up_count = 1000
    sampler.warmup(warm_up_count, tune_freq=0.02)
    start = time.perf_counter()
    sampler.sample(40_000)
    seconds = time.perf_counter() - start
    draws = compute_prior_modes(PREDICTION_POINTS, mode_count) @ sampler.get_samples().samples[:, warm_up_count:]
    ess = draws.shape[1] / emcee.autocorr.integrated_time(draws.T[:, None], tol=0)
    estimates = {
        f"logk{index}": {"mean": point_draws.mean(), "sd": point_draws.std(), "ess": ess[index]}
        for index, point_draws in enumerate(draws)
    }
    print("\n" + json.dumps(estimates | {"seconds": seconds}))


if __name__ == "__main__":
    main(sys.argv[1])
