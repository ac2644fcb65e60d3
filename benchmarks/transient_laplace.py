"""Random linear time-dependent problems whose references are Laplace transforms, inverted numerically."""

import numpy as np
from random_cases import (
    TEST_POINT_COUNT,
    Case,
    Region,
    compute_layer_edges,
    draw_layers,
    draw_log_uniform,
    draw_uniform,
    format_layers,
    round_significant,
)
from scipy.special import ive, kve
from scipy.stats import binom, norm
from transient import Diffusion, TimeRange

INVERSION_ERROR = 1e-7


def invert_laplace(transform, t, term_count=40):
    """Invert `transform` by Abate and Whitt's Euler method, accurate to about 1e-9. The result is zero for t ≤ 0.

    The argument of `transform` has one more axis than `t`. The nodes lie on a vertical line, so unlike Talbot's method
    this one resolves the delay of a sharp front.
    """
    shift = 11.5
    averaged_count = 16
    k = np.arange(term_count + averaged_count + 1)
    weights = (-1.0) ** k * binom.sf(k - term_count - 1, averaged_count, 0.5) * np.where(k, 1, 0.5)
    positive_t = np.where(t > 0, t, 1)
    values = transform((shift + 1j * np.pi * k) / positive_t[..., None]).real
    return (t > 0) * np.exp(shift) / positive_t * (values @ weights)


def compute_even_transform(x, q):
    """Return cosh(q x)/cosh(q) for x between −1 and 1, without overflow."""
    return (np.exp(q * (x[..., None] - 1)) + np.exp(-q * (x[..., None] + 1))) / (1 + np.exp(-2 * q))


def compute_dirichlet_transform(x, s):
    """Return the transform that is 1 at x = 0 and 0 at x = 1."""
    q = np.sqrt(s)
    return (np.exp(-q * x[..., None]) - np.exp(q * (x[..., None] - 2))) / (1 - np.exp(-2 * q))


def compute_inflow_transform(x, s, bath_capacity=0):
    """Return the transform for a unit inflow at x = 0, where there may be a bath, with x = 1 insulated."""
    q = np.sqrt(s)
    return compute_even_transform(1 - x, q) / (q * np.tanh(q) + bath_capacity * s)


def format_cooling_condition(region, biot):
    """Return the boundary condition for the Biot number `biot`, which may be infinite."""
    return "u = base" if np.isinf(biot) else f"-dn(u) = {biot}/{region.length}*(u - base)"


def draw_quench(rng, names):
    """Incompatible initial and boundary conditions. In 2-D the solution is the product of those of two slabs."""
    region = Region(rng, names, aspect=3)
    diffusion = Diffusion(region, 0.005 * region.sides.min() ** 2, 0.3 * region.sides.min() ** 2)
    biots = [np.inf, rng.choice([np.inf, draw_log_uniform(rng, 1, 100)])][: len(names)]

    def compute_slab_profile(x, t, half_width, biot):
        def compute_transform(s):
            q = np.sqrt(s)
            even_part = compute_even_transform(x / half_width - 1, q * half_width)
            return (1 - even_part / (1 + q * np.tanh(q * half_width) / biot)) / s

        return invert_laplace(compute_transform, t)

    def compute_profile(*coordinates):
        *point, t = coordinates
        slabs = [compute_slab_profile(point[axis], t, region.sides[axis] / 2, biot) for axis, biot in enumerate(biots)]
        return np.prod(slabs, axis=0)

    conditions = {diffusion.initial_key: "u = base + size"}
    for index, boundary in enumerate(region.boundaries):
        conditions[boundary] = format_cooling_condition(region, biots[index // 2])
    return diffusion.build_case(conditions, compute_profile, reference_error=INVERSION_ERROR)


def draw_radial(rng):
    """A cylinder or a sphere, cooled at its surface."""
    region = Region(rng, "r", offset=False)
    dimension = rng.integers(2, 4)
    diffusion = Diffusion(region, 0.02, 0.5)
    biot = rng.choice([np.inf, draw_log_uniform(rng, 0.5, 50)], p=[0.3, 0.7])

    def compute_transform(r, s):
        q = np.sqrt(s)
        order = dimension / 2 - 1
        interior = ive(order, q * r) * np.exp(q.real * (r - 1)) / r**order
        return (1 - interior / (ive(order, q) + q * ive(order + 1, q) / biot)) / s

    def compute_profile(r, t):
        return invert_laplace(lambda s: compute_transform(r[:, None], s), t)

    centre, surface = region.boundaries
    conditions = {
        diffusion.initial_key: "u = base + size",
        centre: "u_r = 0",
        surface: format_cooling_condition(region, biot),
    }
    laplacian = f"(u_rr + {dimension - 1}*u_r/r)"
    return diffusion.build_case(conditions, compute_profile, reference_error=INVERSION_ERROR, laplacian=laplacian)


def build_flash_case(diffusion, pulse, compute_profile):
    """A slab with the inflow `pulse`, a formula of unit integral, that raises its final value by the amplitude."""
    front, back = diffusion.region.boundaries
    conditions = {front: f"D*dn(u) = size*{diffusion.region.length}*{pulse}", back: "dn(u) = 0"}
    return diffusion.build_case(conditions, compute_profile, reference_error=INVERSION_ERROR)


def draw_flux_impulse(rng):
    diffusion = Diffusion(Region(rng, "x"), 0.1, 1)
    impulse_time = diffusion.to_time(draw_uniform(rng, 0.05, 0.6))

    def compute_profile(x, t):
        return invert_laplace(lambda s: compute_inflow_transform(x, s), t - impulse_time / diffusion.time_scale)

    return build_flash_case(diffusion, f"delta(t - {impulse_time})", compute_profile)


def draw_narrow_pulse(rng):
    """A smooth pulse that an adaptive integrator can step over."""
    diffusion = Diffusion(Region(rng, "x"), 0.1, 1)
    pulse_time = diffusion.to_time(draw_uniform(rng, 0.1, 0.6))
    width = round_significant(diffusion.duration * draw_log_uniform(rng, 1e-4, 1e-2))

    def compute_profile(x, t):
        # The convolution is over the sixth root of the lag, in which the response is smooth even close to the face.
        lag = t - pulse_time / diffusion.time_scale
        sd = width / diffusion.time_scale
        low, high = np.maximum([lag - 7 * sd, lag + 7 * sd], 0) ** (1 / 6)
        nodes, weights = np.polynomial.legendre.leggauss(150)
        roots = low + (high - low) * (1 + nodes[:, None]) / 2
        response = invert_laplace(lambda s: compute_inflow_transform(x, s), roots**6, term_count=20)
        return 3 * (high - low) * (weights @ (roots**5 * response * norm.pdf(roots**6, lag, sd)))

    pulse = f"exp(-((t - {pulse_time})/{width})^2/2)/({width}*sqrt(2*pi))"
    return build_flash_case(diffusion, pulse, compute_profile)


def draw_stirred_bath(rng):
    """A well-mixed bath at the value of the slab's face, with a constant inflow until a stop time."""
    region = Region(rng, "x")
    capacity = draw_log_uniform(rng, 0.03, 3)
    diffusion = Diffusion(region, 0.05, 1)
    stop_time = diffusion.to_time(draw_uniform(rng, 0.2, 0.7))

    def compute_profile(x, t):
        lags = np.array([t, t - stop_time / diffusion.time_scale])
        start_response, stop_response = invert_laplace(lambda s: compute_inflow_transform(x, s, capacity) / s, lags)
        return (start_response - stop_response) * diffusion.time_scale / stop_time

    inflow = f"where(t < {stop_time}, size*{region.length}/{stop_time}, 0)"
    front, back = region.boundaries
    conditions = {front: f"{capacity}*{region.length}*u_t + D*dn(u) = {inflow}", back: "dn(u) = 0"}
    return diffusion.build_case(conditions, compute_profile, reference_error=INVERSION_ERROR)


def with_lookup_table(case, name, times, values, between):
    table = {"file": {"time": times, "level": values}, "argument": "time", "value": "level", "between": between}
    return case._replace(problem_arguments=case.problem_arguments | {"tables": {name: table}})


def draw_logged_boundary(rng):
    """A Dirichlet value interpolated linearly from a noisy record. The reference is a sum of ramp responses."""
    region = Region(rng, "x")
    row_count = round(draw_log_uniform(rng, 20, 200))
    diffusion = Diffusion(region, 0.1, 3)
    fractions = np.linspace(0, 1, row_count)
    fractions[1:-1] += rng.choice([0, 0.3]) * rng.uniform(-1, 1, row_count - 2) / row_count
    times = np.array([diffusion.to_time(fraction) for fraction in fractions])
    signal = np.sin(draw_uniform(rng, 3, 20) * fractions)
    noise = draw_log_uniform(rng, 0.01, 0.3) * rng.normal(size=row_count) * (fractions > 0)
    values = signal + noise
    knots = times / diffusion.time_scale
    derivative_jumps = np.diff(np.diff(values) / np.diff(knots), prepend=0)

    def compute_profile(x, t):
        lags = t - knots[:-1, None]
        ramp_responses = invert_laplace(lambda s: compute_dirichlet_transform(x, s) / s**2, lags, term_count=20)
        return derivative_jumps @ ramp_responses

    left, right = region.boundaries
    case = diffusion.build_case({left: "u = record(t)", right: "u = base"}, compute_profile, reference_error=1e-6)
    return with_lookup_table(case, "record", times, diffusion.offset + diffusion.amplitude * values, "linear")


def draw_steady_start(rng):
    """A steady initial condition, and a step in one Dirichlet value at the start time or later."""
    region = Region(rng, "x")
    curvature = draw_uniform(rng, 0.5, 4)
    gradient = draw_uniform(rng, -1, 1)
    diffusion = Diffusion(region, 0.03, 1)
    step_time = diffusion.to_time(rng.choice([0, draw_uniform(rng, 0.05, 0.5)]))

    def compute_profile(x, t):
        lag = t - step_time / diffusion.time_scale
        step_response = invert_laplace(lambda s: compute_dirichlet_transform(x, s) / s, lag)
        return curvature * x * (1 - x) + gradient * x + step_response

    left, right = region.boundaries
    conditions = {
        diffusion.initial_key: "steady",
        left: f"u = base + size*step(t - {step_time})",
        right: f"u = base + size*({gradient})",
    }
    source = f" + 2*{curvature}*size*D/{region.length}^2"
    return diffusion.build_case(conditions, compute_profile, source, reference_error=INVERSION_ERROR)


def compute_layered_transform(x, s, edges, conductivities, capacities, biot):
    """Return the transform for a Robin condition with ambient value 1 at x = 0, and the value 0 at x = 1."""
    rates = [np.sqrt(s * capacity / k) for k, capacity in zip(conductivities, capacities, strict=True)]
    widths = np.diff(edges)
    impedance = 0
    reflections = {}
    for layer in reversed(range(len(rates))):
        admittance = conductivities[layer] * rates[layer]
        reflections[layer] = (admittance * impedance - 1) / (admittance * impedance + 1)
        attenuated_reflection = reflections[layer] * np.exp(-2 * rates[layer] * widths[layer])
        impedance = (1 + attenuated_reflection) / (admittance * (1 - attenuated_reflection))
    value = impedance / (impedance + 1 / biot)
    for layer, (q, width) in enumerate(zip(rates, widths, strict=True)):
        depth = np.clip(x[:, None] - edges[layer], 0, width)
        profile = np.exp(-q * depth) + reflections[layer] * np.exp(q * (depth - 2 * width))
        value = value * profile / (1 + reflections[layer] * np.exp(-2 * q * width))
    return value


def draw_layered_slab(rng):
    """Layers that differ in conductivity and heat capacity, with a step in the ambient temperature on one side."""
    region = Region(rng, "x")
    k = draw_log_uniform(rng, 1e-2, 1e2)
    capacity = draw_log_uniform(rng, 1e3, 4e6)
    interfaces, conductivities, conductivity_formula = draw_layers(region, "x", rng.integers(2, 5))
    capacities = np.array([draw_log_uniform(rng, 0.3, 3) for _ in conductivities])
    edges = compute_layer_edges(region, interfaces)
    diffusion_time = np.sum(np.diff(edges) * np.sqrt(capacities / conductivities)) ** 2
    time = TimeRange(region, capacity * region.length**2 / k, diffusion_time * draw_log_uniform(rng, 0.05, 1))
    biot = draw_log_uniform(rng, 1, 100)
    rise = draw_log_uniform(rng, 1, 500)

    def compute_solution(x, t):
        def compute_transform(s):
            return compute_layered_transform(x, s, edges, conductivities, capacities, biot) / s

        return 293 + rise * invert_laplace(compute_transform, t)

    definitions = {
        "k": f"{k}*{conductivity_formula}",
        "capacity": f"{capacity}*{format_layers('x', interfaces, capacities)}",
    }
    left, right = region.boundaries
    conditions = {
        time.initial_key: "T = 293",
        left: f"k*dn(T) = {biot}*{k}/{region.length}*(293 + {rise} - T)",
        right: "T = 293",
    }
    equations = ["capacity*T_t = diff(k*T_x, x)"]
    return time.build_function_case("T", equations, definitions, conditions, compute_solution, INVERSION_ERROR)


class TracerColumn(TimeRange):
    """A pulse of tracer that enters with the flow, and leaves by an outlet with zero gradient."""

    def __init__(self, rng, max_peclet, max_duration):
        region = Region(rng, "x")
        speed = draw_log_uniform(rng, 1e-6, 10)
        super().__init__(region, region.length / speed, draw_uniform(rng, 0.8, max_duration))
        dispersion = round_significant(speed * region.length / draw_log_uniform(rng, 10, max_peclet))
        self.peclet = speed * region.length / dispersion
        self.stop_time = self.to_time(draw_uniform(rng, 0.1, 0.6))
        self.definitions = {"v": speed, "D": dispersion, "feed": draw_log_uniform(rng, 1e-3, 1e3)}
        inlet, outlet = region.boundaries
        self.boundary_conditions = {inlet: f"v*c - D*c_x = v*where(t < {self.stop_time}, feed, 0)", outlet: "c_x = 0"}

    def compute_transfer(self, x, s):
        root = np.sqrt(1 + 4 * s / self.peclet)
        slow_rate = self.peclet * (1 - root) / 2
        fast_rate = self.peclet * (1 + root) / 2
        ratio = (1 - root) / (1 + root)
        profile = np.exp(slow_rate * x[:, None]) - ratio * np.exp(slow_rate + fast_rate * (x[:, None] - 1))
        return 2 * profile / ((1 + root) * (1 - ratio**2 * np.exp(slow_rate - fast_rate)))

    def compute_response(self, compute_transfer, t):
        lags = np.array([t, t - self.stop_time / self.time_scale])
        start_response, stop_response = invert_laplace(lambda s: compute_transfer(s) / s, lags, term_count=100)
        return self.definitions["feed"] * (start_response - stop_response)

    def build_case(self, fields, equations, initial_conditions, compute_solution):
        conditions = {self.initial_key: initial_conditions} | self.boundary_conditions
        return self.build_function_case(
            fields, equations, self.definitions, conditions, compute_solution, INVERSION_ERROR
        )


def draw_tracer(rng):
    column = TracerColumn(rng, 1000, 2.5)

    def compute_solution(x, t):
        return column.compute_response(lambda s: column.compute_transfer(x, s), t)

    return column.build_case("c", ["c_t = D*c_xx - v*c_x"], "c = 0", compute_solution)


def draw_mobile_immobile(rng):
    """The tracer also exchanges with immobile water, whose equation has no spatial derivative."""
    column = TracerColumn(rng, 200, 4)
    capacity_ratio = draw_log_uniform(rng, 0.2, 3)
    exchange_rate = round_significant(draw_log_uniform(rng, 0.3, 30) / column.time_scale)

    def compute_lag_factor(s):
        return 1 / (1 + s / (exchange_rate * column.time_scale))

    def compute_solution(x, t):
        def compute_mobile_transfer(s):
            return column.compute_transfer(x, s * (1 + capacity_ratio * compute_lag_factor(s)))

        mobile = column.compute_response(compute_mobile_transfer, t)
        immobile = column.compute_response(lambda s: compute_lag_factor(s) * compute_mobile_transfer(s), t)
        return mobile, immobile

    equations = [f"c_t + {capacity_ratio}*m_t = D*c_xx - v*c_x", f"m_t = {exchange_rate}*(c - m)"]
    return column.build_case("cm", equations, ["c = 0", "m = 0"], compute_solution)


def compute_drawdown_transform(r, s, outer_radius, casing_storage):
    """Return the transform for a unit rate from a well of radius 1."""
    q = np.sqrt(s)

    def compute_image(order, radius):
        scale = np.exp(q.real * (radius - outer_radius) + q * (1 - outer_radius))
        return ive(order, q * radius) * kve(0, q * outer_radius) / ive(0, q * outer_radius) * scale

    def compute_head(radius):
        return kve(0, q * radius) * np.exp(q * (1 - radius)) - compute_image(0, radius)

    return compute_head(r[:, None]) / (q * (kve(1, q) + compute_image(1, 1)) + casing_storage * s * compute_head(1))


def draw_pumping(rng, variant):
    """A well pumped at a "constant" rate, by a "schedule" that ends in recovery, or with "storage" in its casing."""
    well_radius = draw_log_uniform(rng, 0.05, 0.5)
    transmissivity = draw_log_uniform(rng, 1e-4, 1e3)
    storativity = draw_log_uniform(rng, 1e-5, 1e-2)
    outer_radius = round_significant(well_radius * draw_log_uniform(rng, 1e3, 1e5), 2)
    radius_ratio = outer_radius / well_radius
    time_scale = storativity * well_radius**2 / transmissivity
    end_time = round_significant(time_scale * (radius_ratio * draw_log_uniform(rng, 0.03, 1)) ** 2, 2)
    initial_head = rng.choice([0.0, 120.0])
    base_rate = round_significant(transmissivity * draw_log_uniform(rng, 0.1, 10))
    start_times = np.zeros(1)
    rates = np.array([base_rate])
    if variant == "schedule":
        steps = range(rng.integers(2, 6))
        change_times = [end_time * (step + rng.uniform(0.7, 1.3)) / (len(steps) + 1) for step in steps]
        step_rates = [base_rate * (step + rng.uniform(0.7, 1.3)) for step in steps]
        start_times = np.array([0, *map(round_significant, change_times)])
        rates = np.array([*map(round_significant, step_rates), 0])
    casing_area = round_significant(transmissivity * end_time * draw_log_uniform(rng, 1e-3, 0.1))
    casing_storage = casing_area / (2 * np.pi * well_radius**2 * storativity) if variant == "storage" else 0.0

    radii = well_radius * radius_ratio ** rng.random(TEST_POINT_COUNT)
    times = rng.uniform(0, end_time, TEST_POINT_COUNT)

    def compute_transform(s):
        return compute_drawdown_transform(radii / well_radius, s, radius_ratio, casing_storage) / s

    responses = invert_laplace(compute_transform, (times - start_times[:, None]) / time_scale, term_count=20)
    head = initial_head - np.diff(rates, prepend=0) @ responses / (2 * np.pi * transmissivity)
    rate_formulas = {"constant": f"{base_rate}", "schedule": "rate(t)", "storage": f"{base_rate} + {casing_area}*h_t"}
    arguments = {
        "fields": ["h"],
        "equations": ["S*h_t = T*(h_rr + h_r/r)"],
        "domain": {"r": {"range": [well_radius, outer_radius], "scale": "log"}, "t": [0, end_time]},
        "define": {"S": storativity, "T": transmissivity},
        "conditions": {
            "t = 0": f"h = {initial_head}",
            f"r = {well_radius}": f"2*pi*r*T*h_r = {rate_formulas[variant]}",
            f"r = {outer_radius}": f"h = {initial_head}",
        },
    }
    case = Case(arguments, np.column_stack([radii, times]), {"h": head}, INVERSION_ERROR)
    return with_lookup_table(case, "rate", start_times, rates, "hold") if variant == "schedule" else case
