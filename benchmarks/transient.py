"""Random time-dependent problems whose solutions are formulas, sums of images or integrals.

Formulas use the scaled coordinates X, Y, Z of `random_cases`, and S: the elapsed fraction of the time range.
"""

import numpy as np
from random_cases import (
    Case,
    Region,
    TransportOperator,
    compile_formula,
    draw_coordinate_names,
    draw_log_uniform,
    draw_uniform,
    round_significant,
)
from scipy.special import erf, softmax

IMAGE_INDICES = np.arange(-8, 9)[:, None]


class TimeRange:
    """Adds the time coordinate to a region. The duration is about `scaled_duration` times `time_scale`."""

    def __init__(self, region, time_scale, scaled_duration, offset=False):
        self.region = region
        self.time_scale = time_scale
        self.duration = round_significant(time_scale * scaled_duration, 2)
        self.start_time = round_significant(self.duration * region.rng.choice([0, 0, 0, -1, 10])) if offset else 0
        self.end_time = self.to_time(1)
        self.initial_key = f"t = {self.start_time}"
        region.domain["t"] = [self.start_time, self.end_time]
        region.definitions["S"] = f"(t - ({self.start_time}))/{self.duration}"

    def to_time(self, fraction):
        return round_significant(self.start_time + self.duration * fraction, 10)

    def draw_test_points(self):
        points = self.region.draw_test_points()
        times = self.region.rng.uniform(self.start_time, self.end_time, len(points))
        return np.column_stack([points, times])

    def build_formula_case(self, equation, definitions, conditions):
        """Return the case for the field u whose solution is the definition `exact`."""
        arguments = self.region.build_problem_arguments("u", [equation], definitions, conditions)
        points = self.draw_test_points()
        compute_solution = compile_formula("exact", arguments["define"], self.region.names + "t")
        return Case(arguments, points, {"u": compute_solution(points.T)}, 1e-12)

    def build_function_case(self, fields, equations, definitions, conditions, compute_solution, reference_error=1e-11):
        """Return the case whose solution is `compute_solution` of the scaled coordinates and t / `time_scale`."""
        points = self.draw_test_points()
        values = compute_solution(*self.region.to_scaled(points[:, :-1]).T, points[:, -1] / self.time_scale)
        exact = dict(zip(fields, np.atleast_2d(values), strict=True))
        arguments = self.region.build_problem_arguments(fields, equations, definitions, conditions)
        return Case(arguments, points, exact, reference_error)


class Diffusion(TimeRange):
    """A uniform diffusivity D. The solution is `offset` plus `amplitude` times a profile of order 1.

    Formulas name those two `base` and `size`.
    """

    def __init__(self, region, min_duration=0.01, max_duration=1):
        rng = region.rng
        self.diffusivity = draw_log_uniform(rng, 1e-9, 1e2)
        self.amplitude = draw_log_uniform(rng, 1e-3, 1e3)
        self.offset = round_significant(self.amplitude * rng.choice([0, 0, 3, 100]))
        super().__init__(region, region.length**2 / self.diffusivity, draw_log_uniform(rng, min_duration, max_duration))

    def build_case(
        self, conditions, compute_profile, source="", definitions=None, reference_error=1e-11, laplacian=None
    ):
        def compute_solution(*coordinates):
            return self.offset + self.amplitude * compute_profile(*coordinates)

        if laplacian is None:
            laplacian = "u_xx" if self.region.names == "x" else "laplace(u)"
        definitions = {"D": self.diffusivity, "base": self.offset, "size": self.amplitude} | (definitions or {})
        equations = [f"u_t = D*{laplacian}{source}"]
        conditions = {self.initial_key: "u = base"} | conditions
        return self.build_function_case("u", equations, definitions, conditions, compute_solution, reference_error)


def draw_transient_wave_sum(region):
    """Return a formula between −2 and 2: a standing wave of up to three periods, and a decaying term."""
    rng = region.rng
    oscillation = f"sin({draw_log_uniform(rng, 2, 20)}*S + {draw_uniform(rng, 0, 6.28)})"
    return f"{region.draw_wave(4)}*{oscillation} + {region.draw_wave(3)}*exp(-{draw_log_uniform(rng, 1, 30)}*S)"


def draw_smooth(rng, names, draw_region=Region):
    """Advection, diffusion and reaction, with coefficients that may vary in space and time."""
    region = draw_region(rng, names)
    operator = TransportOperator(region)
    capacity = draw_log_uniform(rng, 1e-3, 1e6)
    time = TimeRange(region, capacity * region.length**2 / operator.k, draw_log_uniform(rng, 0.01, 3), offset=True)
    definitions = operator.definitions | {"capacity": f"{capacity}*exp({rng.choice([0, 0.5])}*{region.draw_wave(3)})"}
    if rng.random() < 0.3:
        definitions["k"] = f"{definitions['k']}*(1 + sin({draw_uniform(rng, 1, 10)}*S)/2)"
    definitions["exact"] = region.draw_smooth_solution(f"2*({draw_transient_wave_sum(region)})")
    equation = f"capacity*u_t + {operator('u')} = capacity*diff(exact, t) + {operator('exact')}"
    return time.build_formula_case(equation, definitions, {time.initial_key: "u = exact"} | operator.draw_conditions())


def draw_nonlinear_diffusion(rng):
    """A diffusivity that is exponential in u, and varies by a factor of up to a few hundred."""
    region = Region(rng, draw_coordinate_names(rng), aspect=3)
    diffusion = Diffusion(region)
    exact = f"{diffusion.offset} + {diffusion.amplitude}*({draw_transient_wave_sum(region)})"
    diffusivity = f"D*exp({draw_uniform(rng, 0.3, 1.5)}*({{0}} - {diffusion.offset})/{diffusion.amplitude})"
    format_operator = f"diff({{0}}, t) - div({diffusivity}*grad({{0}}))".format
    conditions = dict.fromkeys([diffusion.initial_key, *region.boundaries], "u = exact")
    if rng.random() < 0.5:
        conditions[region.boundaries[0]] = "dn(u) = dn(exact)"
    equation = f"{format_operator('u')} = {format_operator('exact')}"
    return diffusion.build_formula_case(equation, {"D": diffusion.diffusivity, "exact": exact}, conditions)


def compute_neumann_kernel(x, source, time, side=1):
    """Return the heat kernel between two insulated ends, accurate for times up to about side²."""
    distances = np.array([x - source + 2 * side * IMAGE_INDICES, x + source + 2 * side * IMAGE_INDICES])
    return np.exp(-(distances**2) / (4 * time)).sum(axis=(0, 1)) / np.sqrt(4 * np.pi * time)


def draw_initial_step(rng):
    """A diffusion couple."""
    region = Region(rng, "x")
    diffusion = Diffusion(region, 0.003, 0.5)
    step_point = region.draw_scaled_point()

    def compute_profile(x, t):
        upper = (x + step_point[0] + 2 * IMAGE_INDICES) / np.sqrt(4 * t)
        lower = (x - step_point[0] + 2 * IMAGE_INDICES) / np.sqrt(4 * t)
        return np.sum(erf(upper) - erf(lower), axis=0) / 2

    initial_condition = f"u = base + where(x < {region.to_physical(step_point)[0]}, size, 0)"
    return diffusion.build_case({diffusion.initial_key: initial_condition, "boundary": "dn(u) = 0"}, compute_profile)


def draw_point_release(rng, names):
    """An instantaneous point source at the start time, sometimes with first-order decay."""
    region = Region(rng, names, aspect=2)
    diffusion = Diffusion(region, 0.01, 0.2)
    source_point = region.draw_scaled_point()
    decay = round_significant(rng.choice([0, 1]) * rng.uniform(0.3, 3) / diffusion.duration)

    def compute_profile(*coordinates):
        *point, t = coordinates
        kernels = [
            compute_neumann_kernel(x, source, t, side)
            for x, source, side in zip(point, source_point, region.sides, strict=True)
        ]
        return np.prod(kernels, axis=0) * np.exp(-decay * diffusion.time_scale * t)

    decay_term = f" - {decay}*(u - base)" if decay else ""
    source = f"{decay_term} + mass*{region.format_delta(source_point)}*delta(t)"
    definitions = {"mass": f"size*{region.length}^{len(names)}"}
    return diffusion.build_case({"boundary": "dn(u) = 0"}, compute_profile, source, definitions)


def draw_source_impulse(rng):
    """Two impulses in time, each smooth in space."""
    diffusion = Diffusion(Region(rng, "x"), 0.01, 0.5)
    mode = rng.integers(1, 4)
    strengths = {}
    for earliest in (0.1, 0.5):
        time = diffusion.to_time(draw_uniform(rng, earliest, earliest + 0.3))
        strengths[time] = draw_uniform(rng, 0.3, 1)

    def compute_profile(x, t):
        lags = t - np.array(list(strengths))[:, None] / diffusion.time_scale
        responses = (lags > 0) * (1 + np.cos(mode * np.pi * x) * np.exp(-((mode * np.pi) ** 2) * np.abs(lags)))
        return np.array(list(strengths.values())) @ responses

    impulses = " + ".join(f"{strength}*delta(t - {time})" for time, strength in strengths.items())
    source = f" + size*(1 + cos({mode}*pi*X))*({impulses})"
    return diffusion.build_case({"boundary": "dn(u) = 0"}, compute_profile, source)


def draw_narrow_feature(rng):
    """A narrow initial Gaussian on an offset of 1e3 to 1e5 times its amplitude."""
    region = Region(rng, "x")
    width = draw_log_uniform(rng, 0.004, 0.03)
    diffusion = Diffusion(region, 3e-4, 1e-2)
    (centre,) = region.draw_scaled_point(0.2)
    diffusion.offset = round_significant(diffusion.amplitude * draw_log_uniform(rng, 1e3, 1e5))

    def compute_profile(x, t):
        return width * np.sqrt(np.pi) * compute_neumann_kernel(x, centre, t + width**2 / 4)

    conditions = {diffusion.initial_key: f"u = base + size*exp(-((X - {centre})/{width})^2)", "boundary": "dn(u) = 0"}
    return diffusion.build_case(conditions, compute_profile, reference_error=1e-9)


def draw_periodic_wave(rng):
    """A smooth pulse that splits in a random proportion and crosses the periodic domain up to three times."""
    region = Region(rng, "x")
    speed = draw_log_uniform(rng, 1e-2, 1e4)
    amplitude = draw_log_uniform(rng, 1e-3, 1e3)
    region.domain["x"] = {"range": region.domain["x"], "periodic": True}
    time = TimeRange(region, region.length / speed, draw_uniform(rng, 0.5, 3))
    fraction = draw_uniform(rng, 0, 1)
    sharpness = draw_uniform(rng, 1, 8)
    phase = draw_uniform(rng, 0, 6.28)
    format_pulse = f"exp({sharpness}*(cos(2*pi*(X {{}} c*t/{region.length}) + {phase}) - 1))".format
    exact = f"{amplitude}*({fraction}*{format_pulse('-')} + (1 - {fraction})*{format_pulse('+')})"
    conditions = {time.initial_key: ["u = exact", "u_t = diff(exact, t)"]}
    return time.build_formula_case("u_tt = c^2*u_xx", {"c": speed, "exact": exact}, conditions)


def draw_reflected_wave(rng):
    """A Gaussian released from rest on a string whose ends are each fixed or free."""
    region = Region(rng, "x")
    speed = draw_log_uniform(rng, 1e-2, 1e4)
    amplitude = draw_log_uniform(rng, 1e-3, 1e3)
    time = TimeRange(region, region.length / speed, draw_uniform(rng, 0.5, 3))
    centre = draw_uniform(rng, 0.4, 0.6)
    width = draw_uniform(rng, 0.04, 0.08)
    left_sign, right_sign = rng.choice([-1.0, 1.0], 2)

    def compute_extension(x):
        direct = np.exp(-(((x - centre + 2 * IMAGE_INDICES) / width) ** 2))
        mirrored = np.exp(-(((x + centre + 2 * IMAGE_INDICES) / width) ** 2))
        return amplitude * np.sum((left_sign * right_sign) ** IMAGE_INDICES * (direct + left_sign * mirrored), axis=0)

    def compute_solution(x, t):
        return (compute_extension(x - t) + compute_extension(x + t)) / 2

    conditions = {time.initial_key: [f"u = {amplitude}*exp(-((X - {centre})/{width})^2)", "u_t = 0"]}
    for boundary, sign in zip(region.boundaries, (left_sign, right_sign), strict=True):
        conditions[boundary] = "u_x = 0" if sign > 0 else "u = 0"
    return time.build_function_case("u", ["u_tt = c^2*u_xx"], {"c": speed}, conditions, compute_solution, 1e-9)


def draw_vibration(rng, names, order):
    """Three damped modes of a string or membrane (order 2) or a hinged beam (order 4), released from rest."""
    region = Region(rng, names, aspect=2)
    amplitude = draw_log_uniform(rng, 1e-5, 1)
    stiffness = draw_log_uniform(rng, 1e-2, 1e6)
    modes = rng.integers(1, 5 if names == "x" else 4, (3, len(names)))
    modes[0] = 1
    weights = [1, draw_uniform(rng, -0.5, 0.5), draw_uniform(rng, -0.5, 0.5)]
    wavenumbers = modes * np.pi / region.sides
    frequencies = np.linalg.norm(wavenumbers, axis=1) ** (order / 2)
    time_scale = np.sqrt(region.length**order / stiffness)
    time = TimeRange(region, time_scale, 2 * np.pi / frequencies[0] * draw_uniform(rng, 0.5, 6 / order))
    damping = round_significant(frequencies[0] / time_scale * draw_log_uniform(rng, 0.02, 3))
    damping *= names == "x" or rng.random() < 0.5

    def compute_solution(*coordinates):
        *point, t = coordinates
        decay = damping * time_scale / 2
        omega = np.sqrt(frequencies[:, None] ** 2 - decay**2 + 0j)
        oscillations = np.exp(-decay * t) * (np.cos(omega * t) + decay * np.sin(omega * t) / omega).real
        mode_shapes = np.prod(np.sin(wavenumbers[:, :, None] * np.array(point)), axis=1)
        return amplitude * (weights @ (mode_shapes * oscillations))

    def format_mode(mode):
        factors = zip(mode, region.scaled_names, region.sides, strict=True)
        return "*".join(f"sin({n}*pi*{x}/{side})" for n, x, side in factors)

    displacement = " + ".join(f"({weight})*{format_mode(mode)}" for weight, mode in zip(weights, modes, strict=True))
    conditions = {time.initial_key: [f"w = {amplitude}*({displacement})", "w_t = 0"], "boundary": ["w = 0"]}
    restoring_force = "stiffness*laplace(w)"
    if order == 4:
        restoring_force = "-stiffness*w_xxxx"
        conditions["boundary"].append("w_xx = 0")
    damping_term = f" + {damping}*w_t" if damping else ""
    equations = [f"w_tt{damping_term} = {restoring_force}"]
    return time.build_function_case("w", equations, {"stiffness": stiffness}, conditions, compute_solution)


def draw_burgers(rng):
    """A sine that steepens to a shock, with Dirichlet ends or periodic with drift, by the Cole-Hopf integral."""
    region = Region(rng, "x")
    speed = draw_log_uniform(rng, 1e-3, 1e2)
    time = TimeRange(region, region.length / speed, draw_uniform(rng, 0.2, 0.8))
    viscosity = round_significant(speed * region.length / draw_log_uniform(rng, 20, 300))
    reynolds = speed * region.length / viscosity
    drift = draw_uniform(rng, -1, 1) * (rng.random() < 0.5)
    conditions = {time.initial_key: f"u = {speed}*({drift} + sin(2*pi*X))"}
    if drift:
        region.domain["x"] = {"range": region.domain["x"], "periodic": True}
    else:
        conditions["boundary"] = "u = 0"

    def compute_solution(x, t):
        z = np.linspace(-10, 10, 1001)[:, None]
        phase = 2 * np.pi * (x - drift * t - z * np.sqrt(4 * t / reynolds))
        weights = softmax(reynolds * np.cos(phase) / (4 * np.pi) - z**2, axis=0)
        return speed * (drift + np.sum(weights * np.sin(phase), axis=0))

    return time.build_function_case("u", ["u_t + u*u_x = nu*u_xx"], {"nu": viscosity}, conditions, compute_solution)


def draw_fisher(rng):
    """Ablowitz and Zeppetella's front. Errors ahead of it grow by a factor of up to exp(10)."""
    region = Region(rng, "x")
    rate = draw_log_uniform(rng, 1e-4, 10)
    width = draw_uniform(rng, 20, 60)
    time = TimeRange(region, 1 / rate, draw_uniform(rng, 3, 10))
    definitions = {
        "rate": rate,
        "D": f"rate*({region.length}/{width})^2",
        "K": draw_log_uniform(rng, 1e-3, 1e6),
        "exact": f"K/(1 + exp({width}*(X - {draw_uniform(rng, 0.1, 0.3)})/sqrt(6) - 5*rate*t/6))^2",
    }
    conditions = dict.fromkeys([time.initial_key, "boundary"], "u = exact")
    return time.build_formula_case("u_t = D*u_xx + rate*u*(1 - u/K)", definitions, conditions)
