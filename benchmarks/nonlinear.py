"""Random steady nonlinear problems whose solutions are formulas, series or elliptic functions.

Where a problem has several solutions, a field's reference values have one row for each.
"""

import numpy as np
from random_cases import (
    Case,
    Region,
    TransportOperator,
    build_formula_case,
    compute_layer_edges,
    draw_coordinate_names,
    draw_layers,
    draw_log_uniform,
    draw_uniform,
    format_layers,
    round_significant,
)
from scipy.optimize import brentq
from scipy.special import ellipj, ellipk

STEFAN_BOLTZMANN = 5.67e-8
AMBIENT = 300  # temperature, in kelvin


def find_root(function, low, high):
    return brentq(function, low, high, xtol=1e-15)


def build_function_case(region, field, equation, definitions, conditions, compute_solution, reference_error=1e-12):
    """Return the case whose solution is `compute_solution` of the scaled coordinates."""
    points = region.draw_test_points()
    exact = np.asarray(compute_solution(*region.to_scaled(points).T))
    arguments = region.build_problem_arguments([field], [equation], definitions, conditions)
    return Case(arguments, points, {field: exact}, reference_error)


def compute_cosh_ratio(inner, outer):
    """Return cosh(inner)/cosh(outer) without overflow."""
    return (np.exp(inner - outer) + np.exp(-inner - outer)) / (1 + np.exp(-2 * outer))


def compute_strip_correction(x, y, sides, screening):
    """Return the solution of −Δw + screening² w = 1 on a strip in x, minus that on a rectangle, with w = 0 around."""
    half_width, half_height = sides / 2
    n = np.arange(4000)[:, None]
    x_wavenumbers = (n + 0.5) * np.pi / half_width
    y_rates = np.hypot(x_wavenumbers, screening)
    weights = 2 * (-1.0) ** n / (half_width * x_wavenumbers * y_rates**2)
    y_factors = compute_cosh_ratio(y_rates * (y - half_height), y_rates * half_height)
    return np.sum(weights * np.cos(x_wavenumbers * (x - half_width)) * y_factors, axis=0)


def draw_eikonal(rng, names):
    """A smoothed distance to the boundary. With u = −ε log w, the equation is ε²Δw = w."""
    region = Region(rng, names, aspect=3)
    smoothing = round_significant(draw_log_uniform(rng, 0.02, 0.3) * region.sides.min() * region.length)
    rate = region.length / smoothing
    half_width = region.sides[0] / 2

    def compute_solution(x, y=None):
        correction = 0 if y is None else rate**2 * compute_strip_correction(x, y, region.sides, rate)
        return -smoothing * np.log(compute_cosh_ratio(rate * (x - half_width), rate * half_width) + correction)

    equation = " + ".join(f"u_{name}^2" for name in names) + " = 1 + eps*laplace(u)"
    conditions = {"boundary": "u = 0"}
    reference_error = 1e-12 if names == "x" else 1e-7
    return build_function_case(region, "u", equation, {"eps": smoothing}, conditions, compute_solution, reference_error)


def build_bratu_case(region, strength, boundary, compute_solutions):
    """Δu + strength·exp(u) = 0 in scaled coordinates, written for a temperature in arbitrary units."""
    rng = region.rng
    k = draw_log_uniform(rng, 1e-2, 1e2)
    rise = rng.choice([1.0, draw_log_uniform(rng, 0.1, 30)])
    boundary_temperature = rng.choice([0.0, AMBIENT])

    def compute_temperatures(*coordinates):
        return boundary_temperature + rise * compute_solutions(*coordinates)

    definitions = {"k": k, "rise": rise, "wall": boundary_temperature, "heat": strength * k * rise / region.length**2}
    equation = "k*laplace(T) + heat*exp((T - wall)/rise) = 0"
    return build_function_case(region, "T", equation, definitions, {boundary: "T = wall"}, compute_temperatures, 1e-10)


def draw_bratu(rng, min_distance, max_distance):
    """Both solutions, at a relative distance below the fold between `min_distance` and `max_distance`."""
    region = Region(rng, "x")
    fold_angle = find_root(lambda angle: angle * np.tanh(angle) - 1, 1, 2)
    draw_distance = draw_uniform if max_distance > 0.5 else draw_log_uniform
    strength = 8 * (fold_angle / np.cosh(fold_angle)) ** 2 * (1 - draw_distance(rng, min_distance, max_distance))

    def compute_residual(angle):
        return 8 * (angle / np.cosh(angle)) ** 2 - strength

    angles = np.array([[find_root(compute_residual, fold_angle, bound)] for bound in (0, 20)])

    def compute_solutions(x):
        return 2 * np.log(np.cosh(angles) / np.cosh(angles * (2 * x - 1)))

    return build_bratu_case(region, strength, "boundary", compute_solutions)


def draw_bratu_disc(rng):
    """Both solutions. The fold of a disc of unit diameter is at a strength of 8."""
    region = Region(rng, "xy", aspect=1)
    strength = draw_uniform(rng, 2, 7.8)
    region.add_shape("outline", centre=[0.5, 0.5], radius=0.5)
    roots = np.sort(np.roots([1, 2 - 32 / strength, 1]))[:, None]

    def compute_solutions(x, y):
        return 2 * np.log((1 + roots) / (1 + 4 * roots * ((x - 0.5) ** 2 + (y - 0.5) ** 2)))

    return build_bratu_case(region, strength, "outline", compute_solutions)


def draw_wave_sum(region):
    """Return a formula with values between −2 and 2."""
    return f"({region.draw_wave(3)} + {draw_uniform(region.rng, 0.1, 1)}*{region.draw_wave(8)})"


def draw_semilinear(rng, names, draw_region=Region):
    """Transport with a sink that increases with u, so that the physical solution is unique."""
    region = draw_region(rng, names)
    operator = TransportOperator(region, advection_probability=0.3)
    amplitude = draw_log_uniform(rng, 1e-3, 1e3)
    sink_type = rng.choice(["cubic", "exp", "sinh", "saturating"])
    offset = 2.2 if sink_type == "saturating" else rng.choice([0, 0, 3, 100])
    excess = f"({{0}}/{amplitude} - {offset})"
    sink_templates = {
        "cubic": f"{excess}^3",
        "exp": f"exp({draw_uniform(rng, 0.5, 2)}*{excess})",
        "sinh": f"sinh({draw_uniform(rng, 0.5, 2)}*{excess})",
        "saturating": f"{{0}}/({round_significant(amplitude * draw_log_uniform(rng, 0.1, 3))} + {{0}})",
    }
    definitions = operator.definitions | {"exact": f"{amplitude}*({offset} + {draw_wave_sum(region)})"}
    definitions["rate"] = round_significant(amplitude * operator.k / region.length**2 * draw_log_uniform(rng, 3, 300))
    equation = " = ".join(f"{operator(u)} + rate*{sink_templates[sink_type].format(u)}" for u in ("u", "exact"))
    return build_formula_case(region, {"u": "exact"}, [equation], definitions, operator.draw_conditions())


def draw_radiating_slab(rng):
    """A heated slab with a conductivity linear in the temperature, one Dirichlet face and one radiating face."""
    region = Region(rng, "x")
    length = region.length
    k_derivative = draw_uniform(rng, -4e-4, 2e-3)
    hot_temperature = draw_uniform(rng, 500, 1500)
    emissivity = draw_uniform(rng, 0.2, 1)
    k = round_significant(emissivity * STEFAN_BOLTZMANN * hot_temperature**3 * length * draw_log_uniform(rng, 0.03, 3))
    heat = round_significant(k / length**2 * rng.uniform(0, 400))
    h = round_significant(k / length * rng.uniform(0, 2))
    source_potential = heat * length**2 / (2 * k)

    def to_kirchhoff(temperature):
        return temperature - AMBIENT + k_derivative * (temperature - AMBIENT) ** 2 / 2

    def compute_flux_residual(face_temperature):
        radiation = emissivity * STEFAN_BOLTZMANN * (face_temperature**4 - AMBIENT**4)
        loss = radiation + h * (face_temperature - AMBIENT)
        return k / length * (to_kirchhoff(hot_temperature) - to_kirchhoff(face_temperature) + source_potential) - loss

    def compute_solution(x):
        face_temperature = find_root(compute_flux_residual, AMBIENT, hot_temperature + 500)
        linear_part = to_kirchhoff(hot_temperature) * (1 - x) + to_kirchhoff(face_temperature) * x
        potential = linear_part + source_potential * x * (1 - x)
        return AMBIENT + 2 * potential / (1 + np.sqrt(1 + 2 * k_derivative * potential))

    definitions = {"k": f"{k}*(1 + ({k_derivative})*(T - {AMBIENT}))", "heat": heat, "h": h, "sigma": STEFAN_BOLTZMANN}
    left, right = region.boundaries
    conditions = {
        left: f"T = {hot_temperature}",
        right: f"-k*dn(T) = {emissivity}*sigma*(T^4 - {AMBIENT}^4) + h*(T - {AMBIENT})",
    }
    return build_function_case(region, "T", "-diff(k*T_x, x) = heat", definitions, conditions, compute_solution)


def draw_radiating_plate(rng):
    """A conductivity that is a power of the temperature. Some or all of the sides radiate."""
    region = Region(rng, "xy", aspect=4)
    temperature = draw_uniform(rng, 400, 1500)
    k = round_significant(STEFAN_BOLTZMANN * temperature**3 * region.length * draw_log_uniform(rng, 0.1, 3))
    conductivity = f"{k}*({{0}}/{temperature})^({draw_uniform(rng, -1, 2)})"
    exact = f"{temperature}*(1 + {draw_uniform(rng, 0.05, 0.25)}*{draw_wave_sum(region)})"
    format_operator = f"div({conductivity}*grad({{0}}))".format
    format_radiation = f"{conductivity}*dn({{0}}) + 0.8*sigma*{{0}}^4".format
    conditions = dict.fromkeys(region.boundaries, f"{format_radiation('T')} = {format_radiation('exact')}")
    for boundary in rng.choice(region.boundaries, rng.integers(3)):
        conditions[str(boundary)] = "T = exact"
    equations = [f"{format_operator('T')} = {format_operator('exact')}"]
    definitions = {"sigma": STEFAN_BOLTZMANN, "exact": exact}
    return build_formula_case(region, {"T": "exact"}, equations, definitions, conditions)


def draw_aquifer(rng, names):
    """Recharge between two rivers, or on an island. The square of the head satisfies Poisson's equation."""
    region = Region(rng, names, aspect=4)
    conductivity = draw_log_uniform(rng, 1e-6, 1e2)
    left_head = draw_log_uniform(rng, 1, 50)
    right_head = round_significant(left_head * rng.uniform(0.15, 1))
    width = region.sides[0]
    recharge_scale = conductivity * (left_head / (region.length * region.sides.min())) ** 2
    recharge = round_significant(recharge_scale * draw_log_uniform(rng, 0.3, 20))

    def compute_solution(x, y=None):
        correction = 0 if y is None else compute_strip_correction(x, y, region.sides, 0)
        mound = x * (width - x) / 2 - correction
        linear_part = left_head**2 + (right_head**2 - left_head**2) * x / width
        return np.sqrt(linear_part + 2 * recharge * region.length**2 / conductivity * mound)

    equation = "div(K*h*grad(h)) = -R"
    conditions = {"boundary": f"h = sqrt({left_head}^2 + ({right_head}^2 - {left_head}^2)*X/{width})"}
    definitions = {"K": conductivity, "R": recharge}
    reference_error = 1e-12 if names == "x" else 1e-8
    return build_function_case(region, "h", equation, definitions, conditions, compute_solution, reference_error)


def draw_burgers(rng):
    """A stationary shock within five widths of a boundary. Beyond that, rounding of the boundary values moves it."""
    region = Region(rng, "x")
    speed = draw_log_uniform(rng, 1e-3, 1e2)
    viscosity = round_significant(speed * region.length / draw_log_uniform(rng, 10, 200))
    reynolds = speed * region.length / viscosity
    shock_distance = draw_uniform(rng, -1, 5)

    def compute_solution(x):
        return -speed * np.tanh((reynolds * (x - 1) + shock_distance) / 2)

    conditions = {boundary: f"u = {compute_solution(x)}" for x, boundary in enumerate(region.boundaries)}
    return build_function_case(region, "u", "u*u_x = nu*u_xx", {"nu": viscosity}, conditions, compute_solution, 1e-11)


def draw_minimal_surface(rng):
    """Scherk's surface, with gradients up to 4."""
    region = Region(rng, "xy", aspect=2)
    rate = draw_uniform(rng, 1, 2.2)
    centre_x, centre_y = (region.sides * rng.uniform(0.4, 0.6, 2)).round(3)
    exact = f"{region.length}/{rate}*log(cos({rate}*(Y - {centre_y}))/cos({rate}*(X - {centre_x})))"
    equation = "div(grad(u)/sqrt(1 + u_x^2 + u_y^2)) = 0"
    return build_formula_case(region, {"u": "exact"}, [equation], {"exact": exact}, {"boundary": "u = exact"})


def draw_p_laplace(rng):
    """A shear-thinning or thickening law, regularised where the gradient is small."""
    region = Region(rng, draw_coordinate_names(rng), aspect=3)
    amplitude = draw_log_uniform(rng, 1e-3, 1e3)
    definitions = {
        "p": draw_uniform(rng, 1.4, 4),
        "slope": round_significant(amplitude / region.length * draw_log_uniform(rng, 1, 5)),
        "exact": f"{amplitude}*({rng.choice([0, 0, 100])} + {region.draw_wave(3)} + {region.draw_wave(5)}/3)",
    }
    format_operator = "div((1 + dot(grad({0}), grad({0}))/slope^2)^(p/2 - 1)*grad({0}))".format
    equation = f"{format_operator('u')} = {format_operator('exact')}"
    return build_formula_case(region, {"u": "exact"}, [equation], definitions, {"boundary": "u = exact"})


def draw_layered_slab(rng):
    """Each layer's conductivity is a different exponential of the temperature. The flux is uniform."""
    region = Region(rng, "x")
    k = draw_log_uniform(rng, 1e-2, 1e2)
    interfaces, conductivities, conductivity_formula = draw_layers(region, "x", rng.integers(2, 5))
    rates = np.array([draw_uniform(rng, 2e-4, 1e-3) * rng.choice([-1, 1, 3]) for _ in conductivities]).round(6)
    edges = compute_layer_edges(region, interfaces)
    scaled_flux = draw_uniform(rng, 100, 600) / np.sum(np.diff(edges) / conductivities)

    def compute_solution(x):
        excess = np.zeros_like(x)
        for low, high, conductivity, rate in zip(edges[:-1], edges[1:], conductivities, rates, strict=True):
            depth = np.clip(x, low, high) - low
            excess = np.log(np.exp(rate * excess) + rate * scaled_flux * depth / conductivity) / rate
        return AMBIENT + excess

    definitions = {
        "slope": format_layers("x", interfaces, rates),
        "k": f"{k}*{conductivity_formula}*exp(slope*(T - {AMBIENT}))",
    }
    dirichlet = f"T = {compute_solution(np.ones(1))[0]}"
    neumann = f"k*dn(T) = {k * scaled_flux / region.length}"
    left, right = region.boundaries
    conditions = {left: f"T = {AMBIENT}", right: str(rng.choice([dirichlet, neumann]))}
    return build_function_case(region, "T", "diff(k*T_x, x) = 0", definitions, conditions, compute_solution, 1e-11)


def draw_log_concentration(rng):
    """Second-order decay over up to three decades, solved for the logarithm of the concentration."""
    region = Region(rng, draw_coordinate_names(rng), aspect=3)
    amplitude = draw_log_uniform(rng, 1e-3, 1e3)
    diffusivity = draw_log_uniform(rng, 1e-9, 1)
    gradients = [draw_log_uniform(rng, 1, 30 / len(region.names)) for _ in region.names]
    depth = " + ".join(f"{gradient}*{name}" for gradient, name in zip(gradients, region.scaled_names, strict=True))
    definitions = {
        "D": diffusivity,
        "rate": 6 * np.sum(np.square(gradients)) * diffusivity / (amplitude * region.length**2),
        "u": "exp(w)",
        "exact": f"{amplitude}/(1 + {depth})^2",
    }
    conditions = {"boundary": str(rng.choice(["u = exact", "w = log(exact)"]))}
    return build_formula_case(region, {"w": "log(exact)"}, ["D*laplace(u) = rate*u^2"], definitions, conditions)


def draw_reacting_pair(rng):
    """Two species, in different units, that consume each other."""
    region = Region(rng, draw_coordinate_names(rng))
    operator = TransportOperator(region, advection_probability=0)
    ratio = draw_log_uniform(rng, 0.1, 1)
    u_scale = draw_log_uniform(rng, 1e-3, 1e3)
    v_scale = draw_log_uniform(rng, 1e-3, 1e3)
    definitions = operator.definitions | {
        "rate": round_significant(operator.k / region.length**2 * draw_log_uniform(rng, 1, 100)),
        "u0": f"{u_scale}*(2.2 + {draw_wave_sum(region)})",
        "v0": f"{v_scale}*(2.2 + {draw_wave_sum(region)})",
    }
    equations = [
        f"{operator('u')} + rate*u*v/{v_scale} = {operator('u0')} + rate*u0*v0/{v_scale}",
        f"{ratio}*({operator('v')}) + rate*u*v/{u_scale} = {ratio}*({operator('v0')}) + rate*u0*v0/{u_scale}",
    ]
    conditions = {
        boundary: [operator.format_condition(condition_type, name, f"{name}0") for name in "uv"]
        for boundary, condition_type in operator.draw_condition_types().items()
    }
    return build_formula_case(region, {"u": "u0", "v": "v0"}, equations, definitions, conditions)


def draw_kovasznay(rng):
    """The Navier-Stokes flow behind a grid, with the pressure fixed at a corner."""
    region = Region(rng, "xy", aspect=2)
    speed = draw_log_uniform(rng, 1e-3, 10)
    density = draw_log_uniform(rng, 1, 1e3)
    spacing = draw_uniform(rng, 0.6, 1.2)
    reynolds = draw_log_uniform(rng, 5, 60)
    definitions = {
        "U": speed,
        "rho": density,
        "nu": f"U*{spacing}*{region.length}/{reynolds}",
        "decay": reynolds / 2 - np.hypot(reynolds / 2, 2 * np.pi),
        "wake": f"exp(decay*(X/{spacing} - {draw_uniform(rng, 0, 0.3)}))",
        "phase": f"2*pi*Y/{spacing} + {draw_uniform(rng, 0, 6.28)}",
        "u0": "U*(1 - wake*cos(phase))",
        "v0": "U*decay/(2*pi)*wake*sin(phase)",
        "p0": "rho*U^2*(1 - wake^2)/2",
    }
    equations = ["u*u_x + v*u_y + p_x/rho = nu*laplace(u)", "u*v_x + v*v_y + p_y/rho = nu*laplace(v)", "u_x + v_y = 0"]
    left, _, bottom, _ = region.boundaries
    conditions = {"boundary": ["u = u0", "v = v0"], f"{left} and {bottom}": "p = p0"}
    return build_formula_case(region, {"u": "u0", "v": "v0", "p": "p0"}, equations, definitions, conditions)


def draw_allen_cahn(rng):
    """Zero and two mirror images: all the solutions while the width is between π and 2π interface lengths."""
    region = Region(rng, "x")
    amplitude = draw_log_uniform(rng, 1e-2, 1e2)
    interface_length = round_significant(region.length / (np.pi * rng.uniform(1.1, 1.9)))
    m = find_root(lambda m: 2 * ellipk(m) * np.sqrt(1 + m) - region.length / interface_length, 0, 1 - 1e-9)

    def compute_solutions(x):
        return np.outer([0, 1, -1], amplitude * np.sqrt(2 * m / (1 + m)) * ellipj(2 * ellipk(m) * x, m)[0])

    equation = f"{interface_length}^2*u_xx + u - u^3/{amplitude}^2 = 0"
    return build_function_case(region, "u", equation, {}, {"boundary": "u = 0"}, compute_solutions, 1e-10)


def draw_buckling(rng):
    """A column clamped at its base, between its first two critical loads: straight, or buckled to either side."""
    region = Region(rng, "x")
    stiffness = draw_log_uniform(rng, 1e-2, 1e6)
    load = round_significant(stiffness * (np.pi / 2 / region.length) ** 2 * draw_log_uniform(rng, 1.1, 6))
    rate = region.length * np.sqrt(load / stiffness)
    m = find_root(lambda m: ellipk(m) - rate, 0, 1 - 1e-9)

    def compute_solutions(x):
        return np.outer([0, 1, -1], 2 * np.arcsin(np.sqrt(m) * ellipj(rate * x, m)[0]))

    equation = "EI*angle_xx + P*sin(angle) = 0"
    definitions = {"EI": stiffness, "P": load}
    base, tip = region.boundaries
    conditions = {base: "angle = 0", tip: "angle_x = 0"}
    return build_function_case(region, "angle", equation, definitions, conditions, compute_solutions, 1e-10)
