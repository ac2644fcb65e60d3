"""The paper's illustration, −θu'' = sin 2πx with u = 0 at both ends, for `paper.py`. References are closed forms."""

import numpy as np
from harness import compute_rms
from matplotlib.figure import Figure
from scipy import stats
from scipy.integrate import cumulative_trapezoid

import probpde

KERNEL_COLOURS = {"natural": "C0", "matern72": "C1", "squared-exponential": "C2"}
X_GRID = np.linspace(0, 1, 401)
SENSORS = np.array([0.25, 0.75])
NOISE = 0.001
SEED = 0
POINT_COUNTS = (5, 10, 20, 40, 80, 160)
THETA_POINT_COUNTS = (3, 5, 10, 20)
COMPARED_KERNELS = ("natural", "matern72")
LIKELIHOODS = ("plug-in", "marginal")


def compute_exact_solution(x, theta=1.0):
    return np.sin(2 * np.pi * x) / (4 * np.pi**2 * theta)


def build_problem(kernel, point_count, **overrides):
    return probpde.Problem(
        fields=["u"],
        equations=["-θ*u_xx = sin(2*pi*x)"],
        domain={"x": [0, 1]},
        conditions={"boundary": "u = 0"},
        parameters={"θ": "LogNormal(0, 1)"},
        solver={"kernel": kernel, "points": point_count},
        **overrides,
    )


def solve_poisson(kernel, point_count):
    return probpde.solve(build_problem(kernel, point_count), {"θ": 1}, strict=False)


def run_samples_experiment():
    figure = Figure((8.6, 4.8), layout="constrained")
    rows = []
    for row_axes, kernel in zip(figure.subplots(2, 2, sharex=True), COMPARED_KERNELS, strict=True):
        for axes, point_count in zip(row_axes, (3, 10), strict=True):
            solution = solve_poisson(kernel, point_count)
            title = f"{kernel}, {point_count} points"
            _plot_samples(axes, solution, KERNEL_COLOURS[kernel], title, as_error=point_count > 3)
            sd = solution.sd(X_GRID)
            rows.append(
                {
                    "Kernel": kernel,
                    "Points": point_count,
                    "Verified": solution.verified,
                    "Largest error": f"{np.abs(solution.mean(X_GRID) - compute_exact_solution(X_GRID)).max():.1e}",
                    "Largest sd": f"{sd.max():.1e}",
                    "sd at x = 0": f"{sd[0]:.1e}",
                }
            )
    figure.legend(*row_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure, rows


def _plot_samples(axes, solution, colour, title, as_error):
    baseline = compute_exact_solution(X_GRID) if as_error else 0
    draws = solution.sample(X_GRID, 12, seed=SEED) - baseline
    axes.plot(X_GRID, draws.T, color=colour, alpha=0.4, linewidth=0.7, label=["12 draws"] + ["_"] * 11)
    axes.plot(X_GRID, solution.mean(X_GRID) - baseline, color=colour, linewidth=2, label="mean")
    axes.plot(X_GRID, compute_exact_solution(X_GRID) - baseline, "k--", linewidth=1, label="exact")
    marker_y = np.full(len(solution.points), 0.02)
    axes.plot(solution.points, marker_y, "k^", ms=4, transform=axes.get_xaxis_transform(), label="points")
    axes.set(title=title, xlabel="x", ylabel="u − exact" if as_error else "u")
    axes.ticklabel_format(axis="y", scilimits=(-3, 3))


def measure_errors(kernel, counts=POINT_COUNTS):
    """Return the RMS error, the RMS sd and whether the solve is verified, for each of `counts`."""
    solutions = [solve_poisson(kernel, point_count) for point_count in counts]
    return (
        np.array([compute_rms(solution.mean(X_GRID) - compute_exact_solution(X_GRID)) for solution in solutions]),
        np.array([compute_rms(solution.sd(X_GRID)) for solution in solutions]),
        [solution.verified for solution in solutions],
    )


def compute_rates(values, counts=POINT_COUNTS):
    """Return the convergence rate p in m⁻ᵖ, between successive point counts m."""
    return -np.diff(np.log(values)) / np.diff(np.log(counts))


def _format_rates(values):
    return ["", *(f"{rate:.1f}".replace("-", "−") for rate in compute_rates(values))]


def run_convergence_experiment():
    figure = Figure((7.5, 4.2), layout="constrained")
    rows = []
    axes = figure.subplots()
    for kernel, colour in KERNEL_COLOURS.items():
        error, sd, verified = measure_errors(kernel)
        axes.loglog(POINT_COUNTS, error, "o-", color=colour, label=f"{kernel}: error")
        axes.loglog(POINT_COUNTS, sd, "o--", color=colour, markerfacecolor="white", label=f"{kernel}: sd")
        error_rates = _format_rates(error)
        sd_rates = _format_rates(sd)
        rows += [
            {
                "Kernel": kernel,
                "Points": point_count,
                "Verified": verified[row],
                "Error": f"{error[row]:.1e}",
                "Rate of error": error_rates[row],
                "sd": f"{sd[row]:.1e}",
                "Rate of sd": sd_rates[row],
                "Error / sd": f"{error[row] / sd[row]:.2g}",
            }
            for row, point_count in enumerate(POINT_COUNTS)
        ]
    axes.set_xticks(POINT_COUNTS, map(str, POINT_COUNTS))
    axes.minorticks_off()
    axes.set(xlabel="interior points", ylabel="RMS over the line")
    figure.legend(loc="outside right center", frameon=False)
    return figure, rows


def simulate_measurements():
    return compute_exact_solution(SENSORS) + NOISE * np.random.default_rng(SEED).normal(size=len(SENSORS))


def compute_exact_posterior():
    """Return a grid of θ, the density on it, and its evenly spaced quantiles, which serve as draws."""
    thetas = np.linspace(0.5, 2, 6001)
    predictions = compute_exact_solution(SENSORS, thetas[:, None])
    likelihood = stats.norm.pdf(simulate_measurements(), predictions, NOISE).prod(axis=1)
    density = stats.lognorm.pdf(thetas, 1) * likelihood
    density /= np.trapezoid(density, thetas)
    cumulative = cumulative_trapezoid(density, thetas, initial=0)
    return thetas, density, np.interp((np.arange(20_000) + 0.5) / 20_000, cumulative, thetas)


def infer_theta(kernel, point_count, likelihood):
    data = [{"file": {"x": SENSORS, "u": simulate_measurements()}, "noise": NOISE}]
    problem = build_problem(kernel, point_count, data=data, sampler={"likelihood": likelihood})
    return probpde.infer(problem, strict=False)


def run_theta_experiment():
    figure = Figure((10, 5.6), layout="constrained")
    thetas, density, quantiles = compute_exact_posterior()
    rows = [_build_theta_row("exact", "", "", "", quantiles)]
    for row_axes, kernel in zip(figure.subplots(2, 2, sharex=True, sharey=True), COMPARED_KERNELS, strict=True):
        for axes, likelihood in zip(row_axes, LIKELIHOODS, strict=True):
            axes.fill_between(thetas, density, color="0.85", label="exact")
            axes.axvline(1, color="k", linestyle=":", linewidth=1)
            axes.set(title=f"{kernel}, {likelihood}", xlabel="θ", ylabel="density", xlim=(0.4, 1.6), ylim=(0, 25))
            axes.label_outer()
        for point_count in THETA_POINT_COUNTS:
            for axes, likelihood in zip(row_axes, LIKELIHOODS, strict=True):
                posterior = infer_theta(kernel, point_count, likelihood)
                axes.plot(*_estimate_density(posterior.draws["θ"]), label=f"{point_count} points")
                axes.legend(frameon=False)
                rows.append(_build_theta_row(kernel, point_count, likelihood, posterior.verified, posterior.draws["θ"]))
    return figure, rows


def _estimate_density(draws):
    """The estimate is in log θ, where the widest posteriors have no long tail to inflate the bandwidth."""
    thetas = np.linspace(0.4, 1.6, 600)
    return thetas, stats.gaussian_kde(np.log(draws))(np.log(thetas)) / thetas


def _build_theta_row(kernel, point_count, likelihood, verified, draws):
    low, high = np.quantile(draws, [0.025, 0.975])
    return {
        "Kernel": kernel,
        "Points": point_count,
        "Likelihood": likelihood,
        "Verified": verified,
        "θ": f"{draws.mean():.3f} ± {draws.std():.3f}",
        "95% interval": f"{low:.3f} to {high:.3f}",
        "Covers 1": bool(low <= 1 <= high),
    }
