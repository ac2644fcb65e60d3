"""The paper's nonlinear example, the steady Allen-Cahn equation, for `paper.py`. References are from scikit-fem."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import allen_cahn
import numpy as np
from allen_cahn import BRANCHES, MAX_DELTA, MIN_DELTA, SENSORS
from harness import compute_rms
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from scipy import stats

import probpde

TRUE_DELTA = 0.04
NOISE = 0.1
SEED = 0
IMAGE_SIZE = 50
CELL_COUNTS = (5, 10, 20, 40)
NEWTON_SETTINGS = {f"points = {count}": {"solver": {"points": count}} for count in (100, 200, 400, 800)} | {
    "refined": {}
}
SPLIT_SETTINGS = {
    f"{layout}, points = {count}": {
        "solver": {"points": count, "layout": layout, "kernel": "squared-exponential"},
        "sampler": {"method": "pseudo-marginal", "draws": 1600},
    }
    for layout, count in (("grid", 25), ("grid", 81), ("grid", 196), ("halton", 25))
}


def run_solutions_experiment():
    pixel_centres = (np.arange(IMAGE_SIZE) + 0.5) / IMAGE_SIZE
    points = np.stack(np.meshgrid(pixel_centres, pixel_centres), axis=-1).reshape(-1, 2)
    references = {name: allen_cahn.solve_reference(TRUE_DELTA, name)(points) for name in BRANCHES}
    arguments = allen_cahn.build_problem_arguments(np.zeros(len(SENSORS)), NOISE, solver={"tolerance": 0.01})
    solution = probpde.solve(probpde.Problem(**arguments), {"δ": TRUE_DELTA}, strict=False)
    rows = []
    images = {}
    for branch in solution.branches:
        mean = branch.mean(points)
        sd = branch.sd(points)
        name = min(BRANCHES, key=lambda name: compute_rms(mean - references[name]))
        error = np.abs(mean - references[name])
        images[name] = mean, sd, error
        rows.append(
            {
                "Solution": name,
                "Verified": solution.verified,
                "Engine": branch.engine,
                "Points": f"{len(branch.points):,}",
                "RMS error": f"{compute_rms(error):.1e}",
                "RMS sd": f"{compute_rms(sd):.1e}",
                "Largest error": f"{error.max():.1e}",
                "z": f"{compute_rms(error / sd):.2f}",
                "Within 1.96 sd": f"{np.mean(error < 1.96 * sd):.1%}",
            }
        )
    return _plot_solutions(images), rows


def _plot_solutions(images):
    figure = Figure((8.6, 7.6), layout="constrained")
    grid = figure.subplots(3, len(images), sharex=True, sharey=True, squeeze=False)
    error_style = {"norm": BoundaryNorm([1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1], 256, extend="min")}
    styles = {"mean": {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}, "sd": error_style, "size of the error": error_style}
    for row, (label, style) in enumerate(styles.items()):
        for axes, (branch, values) in zip(grid[row], images.items(), strict=True):
            pixels = values[row].reshape(IMAGE_SIZE, IMAGE_SIZE)
            image = axes.imshow(pixels, origin="lower", extent=(0, 1, 0, 1), **style)
            axes.set(title=branch if row == 0 else "", xlabel="x", ylabel="y", xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
            axes.set(xticklabels=("0", "0.5", "1"), yticklabels=("0", "0.5", "1"))
            axes.label_outer()
        figure.colorbar(image, ax=grid[row], label=label, format="%g", shrink=0.9)
    if "saddle" in images:
        grid[0, list(images).index("saddle")].plot(*SENSORS.T, "o", color="k", markerfacecolor="white", ms=4)
    return figure


class FitResult(NamedTuple):
    summary: dict  # the contents of summary.json
    draws: np.ndarray
    length_scales: np.ndarray | None


def infer_delta(measurements, settings):
    problem = probpde.Problem(**allen_cahn.build_problem_arguments(measurements, NOISE, **settings))
    posterior = probpde.infer(problem, strict=False)
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "result")
        posterior.save(output_directory)
        summary = json.loads((output_directory / "summary.json").read_text(encoding="utf-8"))
    length_scales = np.ravel(posterior.to_arviz()["sample_stats"]["length"]) if "sampler" in settings else None
    return FitResult(summary, posterior.draws["δ"], length_scales)


def run_delta_experiment():
    splines = allen_cahn.build_forward_splines()
    measurements = splines["saddle"](TRUE_DELTA) + NOISE * np.random.default_rng(SEED).normal(size=len(SENSORS))
    reference = allen_cahn.compute_grid_posterior(splines, measurements, NOISE)
    figure = Figure((11, 3.9), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes in panels:
        axes.fill_between(reference.deltas, reference.density.sum(axis=0), color="0.85", label="reference")
        axes.axvline(TRUE_DELTA, color="k", linestyle=":", linewidth=1)
    rows = [
        _build_row("Reference", "80 × 80, biquadratic", reference.mean, reference.sd, reference.interval),
        *_fit_finite_elements(panels[0], measurements),
        *_fit_probpde(panels[1], measurements, "Newton", NEWTON_SETTINGS),
        *_fit_probpde(panels[2], measurements, "Split", SPLIT_SETTINGS),
    ]
    titles = ("Bilinear finite elements", "Newton's method (the default)", "Latent split (the paper's scheme)")
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="δ", ylabel="density", xlim=(MIN_DELTA, MAX_DELTA), ylim=(0, None))
        axes.label_outer()
        axes.legend(frameon=False, fontsize=9)
    return figure, rows


def _fit_finite_elements(axes, measurements):
    """Plot the posterior on each mesh, and yield its table row."""
    for cells in CELL_COUNTS:
        splines = allen_cahn.build_forward_splines(cells=cells, degree=1)
        posterior = allen_cahn.compute_grid_posterior(splines, measurements, NOISE)
        axes.plot(posterior.deltas, posterior.density.sum(axis=0), label=f"{cells} × {cells}")
        yield _build_row("Finite elements", f"{cells} × {cells}", posterior.mean, posterior.sd, posterior.interval)


def _fit_probpde(axes, measurements, scheme, settings_by_name):
    """Plot the posterior for each of the settings, and yield its table row."""
    for name, settings in settings_by_name.items():
        try:
            fit = infer_delta(measurements, settings)
        except probpde.UnresolvedError as error:
            print(f"{scheme}, {name}: {error}\n")
            axes.plot([], [], " ", label=f"{name}: no answer")
            yield {"Scheme": scheme, "Setting": name, "δ": "no answer", "Verified": False}
            continue
        axes.plot(*_estimate_density(fit.draws), label=name if fit.summary["verified"] else f"{name}: unverified")
        interval = np.quantile(fit.draws, [0.025, 0.975])
        yield _build_row(scheme, name, fit.draws.mean(), fit.draws.std(), interval) | _build_solver_cells(fit)


def _estimate_density(draws):
    """The estimate is reflected at the prior's lower bound, where the density does not fall to zero."""
    deltas = np.linspace(MIN_DELTA, MAX_DELTA, 400)
    density = stats.gaussian_kde(draws)
    return deltas, density(deltas) + density(2 * MIN_DELTA - deltas)


def _build_row(scheme, setting_name, mean, sd, interval):
    return {
        "Scheme": scheme,
        "Setting": setting_name,
        "δ": f"{mean:.4f} ± {sd:.4f}",
        "95% interval": f"{interval[0]:.3f} to {interval[1]:.3f}",
    }


def _build_solver_cells(fit):
    solver = fit.summary["solver"]
    cells = {"Verified": fit.summary["verified"]}
    if fit.length_scales is None:
        cells["Points used"] = f"{solver['points']:,} {solver['engine']}"
    else:
        cells["Points used"] = f"{solver['points']:,}, coarse {fit.summary['sampler']['coarse_points']:,}"
    cells["Solver share"] = f"{fit.summary['parameters']['δ']['solver_share']:.1%}"
    cells["Solves"] = f"{solver['solves']:,}"
    if fit.length_scales is not None:
        cells["Median length"] = f"{np.median(fit.length_scales):.2f}"
    return cells
