"""Families of the `parts` study whose references are built from Green's functions in one coordinate."""

import numpy as np
from heat_kernels import CompositeBall, Slab, compute_advected_response, compute_well_response, integrate_over_lags
from parts import NUMERICAL_ERROR, Conductor, Part, PartBuilder, PartRegion, draw_contrast, draw_thin_side
from random_cases import TEST_POINT_COUNT, draw_log_uniform, draw_uniform, format_layers, round_significant
from transient import TimeRange
from transient_laplace import invert_laplace

# After this many time constants a response is steady, to 1e-11.
_STEADY_TIME_CONSTANTS = 25


def format_face_conditions(conductor, slabs):
    """Return the condition on each face of the box that is the product of `slabs`."""
    faces = [(slab, biot) for slab in slabs for biot in (slab.low_biot, slab.high_biot)]
    return {
        boundary: conductor.format_cooling_condition(biot, format_conductivity(slab))
        for boundary, (slab, biot) in zip(conductor.region.boundaries, faces, strict=True)
    }


def format_conductivity(slab):
    return "k" if slab.diffusivity == 1 else f"({slab.diffusivity}*k)"


def build_heater_part(conductor, slabs, compute_history=None, history="1"):
    """Return a box with a rectangular heater on its top face.

    Args:
        conductor: The material and the region.
        slabs: The factor of the box along each axis.
        compute_history: With time, maps the impulse response, a function of the lags, and the times to the solution.
        history: The formula of the heater's power, relative to its maximum.
    """
    region = conductor.region
    *lateral_slabs, normal_slab = slabs
    starts = (region.sides[:-1] * region.rng.uniform(0.1, 0.5, len(lateral_slabs))).round(3)
    stops = (starts + region.sides[:-1] * region.rng.uniform(0.1, 0.4, len(lateral_slabs))).round(3)

    def compute_impulse_response(point, lags):
        response = normal_slab.compute_point_response(point[-1], lags, normal_slab.length)
        for slab, x, start, stop in zip(lateral_slabs, point[:-1], starts, stops, strict=True):
            response *= slab.compute_interval_response(x, lags, start, stop)
        return response

    if conductor.time:
        end_time = conductor.time.duration / conductor.time.time_scale
    else:
        end_time = _STEADY_TIME_CONSTANTS * normal_slab.max_time_constant
    heater_centre = np.append((starts + stops) / 2, normal_slab.length)[:, None]
    peak = integrate_over_lags(lambda lags: compute_impulse_response(heater_centre, lags), np.array([end_time]))
    scaled_flux = round_significant(1 / peak[0])

    def compute_profile(*coordinates):
        def compute_response(lags):
            return scaled_flux * compute_impulse_response(coordinates[: len(slabs)], lags)

        if conductor.time:
            return compute_history(compute_response, coordinates[-1])
        return integrate_over_lags(compute_response, np.full_like(coordinates[0], end_time))

    conductor.definitions["flux"] = f"{scaled_flux}*k*rise/{region.length}"
    conditions = format_face_conditions(conductor, slabs)
    top_face = region.boundaries[-1]
    conditions["boundary"] = conditions.pop(top_face)
    intervals = (
        region.format_interval(axis, start, stop) for axis, (start, stop) in enumerate(zip(starts, stops, strict=True))
    )
    conditions[" and ".join([top_face, *intervals])] = conductor.format_cooling_condition(
        normal_slab.high_biot, format_conductivity(normal_slab), f"flux*{history}"
    )
    if conductor.time:
        conditions[conductor.time.initial_key] = "T = base"
    flux = ", ".join(f"{format_conductivity(slab)}*T_{name}" for slab, name in zip(slabs, region.names, strict=True))
    return conductor.build_profile_part(conductor.format_equation(f"[{flux}]"), conditions, compute_profile)


def draw_heat_spreader(rng):
    """A component on a thin plate that is cooled on both sides. Half are anisotropic, like a circuit board."""
    thickness = draw_thin_side(rng)
    region = PartRegion(rng, "xyz", [1, draw_uniform(rng, 0.4, 1), thickness])
    anisotropy = draw_log_uniform(rng, 0.01, 0.3) if rng.random() < 0.5 else 1
    spreading_length = draw_log_uniform(rng, 0.05, 1)
    biot = round_significant(thickness / (2 * anisotropy * spreading_length**2))
    slabs = [Slab(1), Slab(region.sides[1]), Slab(thickness, biot, biot, anisotropy)]
    return build_heater_part(Conductor(region), slabs)


def draw_heated_block(rng, names, *, is_periodic=False, is_thin=False):
    """A heater that is switched off during the run, or modulated for one to three periods."""
    sides = [1, draw_uniform(rng, 0.4, 1), draw_thin_side(rng)] if is_thin else None
    region = PartRegion(rng, names, sides)
    conductor = Conductor(region)
    conductor.add_time(draw_log_uniform(rng, 0.01, 0.3))
    time = conductor.time
    biot = draw_log_uniform(rng, 0.02, 5) * (region.sides[-1] if is_thin else 1)
    slabs = [Slab(side, round_significant(biot), round_significant(biot)) for side in region.sides]
    if is_periodic:
        period = round_significant(time.duration / rng.uniform(1, 3))

        def compute_modulated_response(compute_response, t):
            frequency = 2 * np.pi * time.time_scale / period
            return integrate_over_lags(lambda lags: compute_response(lags) * np.sin(frequency * (t - lags) / 2) ** 2, t)

        return build_heater_part(conductor, slabs, compute_modulated_response, f"(1 - cos(2*pi*t/{period}))/2")
    stop_time = time.to_time(draw_uniform(rng, 0.3, 0.7))

    def compute_switched_response(compute_response, t):
        lags_since_stop = t - stop_time / time.time_scale
        is_stopped = lags_since_stop > 0
        stop_response = integrate_over_lags(compute_response, np.where(is_stopped, lags_since_stop, t))
        return integrate_over_lags(compute_response, t) - is_stopped * stop_response

    return build_heater_part(conductor, slabs, compute_switched_response, f"where(t < {stop_time}, 1, 0)")


def draw_fin(rng):
    """A thin fin with an isothermal root, and a length of 0.5 to 6 times the decay length of its temperature."""
    thickness = draw_thin_side(rng)
    region = PartRegion(rng, "xyz", [draw_uniform(rng, 0.2, 1), thickness, 1])
    conductor = Conductor(region)
    biot = round_significant(draw_log_uniform(rng, 0.5, 6) ** 2 * thickness / 2)
    slabs = [Slab(region.sides[0], biot, biot), Slab(thickness, biot, biot), Slab(1, biot, np.inf)]
    end_time = _STEADY_TIME_CONSTANTS * min(slab.max_time_constant for slab in slabs)

    def compute_profile(x, y, z):
        def compute_response(lags):
            cross_section = slabs[0].compute_uniform_response(x, lags) * slabs[1].compute_uniform_response(y, lags)
            return cross_section * slabs[2].compute_boundary_response(z, lags)

        return integrate_over_lags(compute_response, np.full_like(x, end_time))

    conditions = {region.boundaries[-1]: "T = base + rise", "boundary": conductor.format_cooling_condition(biot)}
    return conductor.build_profile_part(conductor.format_equation(), conditions, compute_profile)


def draw_quench_biot(rng):
    return np.inf if rng.random() < 0.25 else draw_log_uniform(rng, 1, 100)


def draw_quenched_brick(rng, names, *, is_nonlinear=False):
    """Initial values that are incompatible with the conditions, which differ between the faces.

    If `is_nonlinear`, the conductivity and the capacity are the same linear function of T, and no face has a Robin
    condition. Kirchhoff's transform then gives the solution.
    """
    region = PartRegion(rng, names)
    conductor = Conductor(region)
    conductor.add_time(region.sides.min() ** 2 * draw_log_uniform(rng, 0.02, 0.3))
    if is_nonlinear:
        slabs = [Slab(side, rng.choice([0, np.inf]), np.inf) for side in region.sides]
        slope = round_significant(draw_contrast(rng, 5) - 1)
        factor = f"(1 + ({slope})*(T - base)/rise)"
        equation = conductor.format_equation(f"k*{factor}*grad(T)", f"capacity*{factor}")
    else:
        slabs = [Slab(side, rng.choice([0, draw_quench_biot(rng)]), draw_quench_biot(rng)) for side in region.sides]
        slope = 0
        equation = conductor.format_equation()

    def compute_profile(*coordinates):
        *point, t = coordinates
        factors = [slab.compute_uniform_response(x, t) for slab, x in zip(slabs, point, strict=True)]
        potential = (1 + slope / 2) * np.prod(factors, axis=0)
        return 2 * potential / (1 + np.sqrt(1 + 2 * slope * potential))

    conditions = {conductor.time.initial_key: "T = base + rise"} | format_face_conditions(conductor, slabs)
    return conductor.build_profile_part(equation, conditions, compute_profile)


def draw_quenched_cylinder(rng, names):
    """A billet, in r and z with the axis in the domain, or as a 3-D solid."""
    is_axisymmetric = names == "rz"
    height = draw_log_uniform(rng, 0.3, 3)
    sides = np.array([0.5, height] if is_axisymmetric else [1, 1, height])
    region = PartRegion(rng, names, (sides / sides.max()).round(3), offset=not is_axisymmetric)
    radius = region.sides[0] if is_axisymmetric else region.sides[0] / 2
    conductor = Conductor(region)
    conductor.add_time(min(2 * radius, region.sides[-1]) ** 2 * draw_log_uniform(rng, 0.02, 0.3))
    disc = CompositeBall(2, radius, draw_quench_biot(rng))
    slab = Slab(region.sides[-1], draw_quench_biot(rng), draw_quench_biot(rng))
    conditions = {
        conductor.time.initial_key: "T = base + rise",
        region.boundaries[-2]: conductor.format_cooling_condition(slab.low_biot),
        region.boundaries[-1]: conductor.format_cooling_condition(slab.high_biot),
        "boundary": conductor.format_cooling_condition(disc.biot),
    }
    if is_axisymmetric:
        conditions[region.boundaries[0]] = "T_r = 0"
        equation = "capacity*T_t = k*(T_rr + T_r/r + T_zz)"
    else:
        region.add_shape("outline", centre=[radius, radius], radius=radius)
        equation = conductor.format_equation()

    def compute_profile(*coordinates):
        *section_point, z, t = coordinates
        r = section_point[0] if is_axisymmetric else np.hypot(*(np.array(section_point) - radius))
        return disc.compute_uniform_response(r, t) * slab.compute_uniform_response(z, t)

    return conductor.build_profile_part(equation, conditions, compute_profile)


def draw_quenched_composite(rng, names):
    """A disc or a ball with a core of another material. Half the shells are thin coatings."""
    dimension = len(names)
    region = PartRegion(rng, names, np.ones(dimension))
    centre = np.full(dimension, 0.5)
    region.add_shape("outline", centre=centre, radius=0.5)
    shell_thickness = draw_thin_side(rng) if rng.random() < 0.5 else draw_uniform(rng, 0.15, 0.35)
    core_radius = 0.5 - shell_thickness
    conductivity, capacity = draw_contrast(rng, 100), draw_log_uniform(rng, 0.3, 3)
    ball = CompositeBall(dimension, 0.5, draw_quench_biot(rng), 2 * core_radius, conductivity, capacity)
    core_resistance = core_radius / ((dimension + 2) * conductivity) + shell_thickness + 1 / ball.biot
    time_constant = capacity * core_radius / dimension * core_resistance + shell_thickness**2 / 3
    conductor = Conductor(region)
    conductor.add_time(time_constant * draw_log_uniform(rng, 0.2, 2))
    core = region.format_ball(centre, core_radius)

    def compute_profile(*coordinates):
        *point, t = coordinates
        return ball.compute_uniform_response(np.linalg.norm(np.array(point) - 0.5, axis=0), t)

    equation = conductor.format_equation(
        f"k*where({core}, {conductivity}, 1)*grad(T)", f"capacity*where({core}, {capacity}, 1)"
    )
    conditions = {
        conductor.time.initial_key: "T = base + rise",
        "outline": conductor.format_cooling_condition(ball.biot),
    }
    return conductor.build_profile_part(equation, conditions, compute_profile)


def compute_layered_transfer(z, s, wavenumber, layers, biot):
    """Return the transform of the response to an inflow cos(`wavenumber` x) delta(t) into the top of a stack.

    Args:
        z: Heights above the bottom face, broadcastable with `s`.
        s: The Laplace variable, which is 0 for the steady state.
        wavenumber: The magnitude of the lateral wave vector.
        layers: The thickness, conductivity and capacity of each layer, from the bottom.
        biot: The heat transfer coefficient of the bottom face.
    """
    admittance = biot
    profile = 1
    for thickness, conductivity, capacity in layers:
        # The offset avoids 0/0 for the uniform steady mode.
        q = np.sqrt(wavenumber**2 + s * capacity / conductivity + 1e-100)
        height = np.clip(z, 0, thickness)
        ratio = admittance / (conductivity * q)
        top_value, value = (2 + (1 - ratio) * np.expm1(-2 * q * level) for level in (thickness, height))
        profile = profile * np.exp(q * (height - thickness)) * value / top_value
        admittance = conductivity * q * (2 * ratio - (1 - ratio) * np.expm1(-2 * q * thickness)) / top_value
        z = z - thickness
    return profile / admittance


def draw_coated_plate(rng, names, *, is_transient=False):
    """One to three layers under a thin coating, with a non-uniform inflow that is periodic if `is_transient`."""
    thicknesses = [*(draw_uniform(rng, 0.03, 0.12) for _ in range(rng.integers(1, 4))), draw_thin_side(rng)]
    conductivities = [1, *(draw_contrast(rng, 30) for _ in thicknesses[2:]), draw_contrast(rng)]
    capacities = [1, *(draw_log_uniform(rng, 0.3, 3) for _ in thicknesses[1:])]
    layers = list(zip(thicknesses, conductivities, capacities, strict=True))
    height = sum(thicknesses)
    region = PartRegion(rng, names, [*[1, draw_uniform(rng, 0.4, 1)][: len(names) - 1], height])
    conductor = Conductor(region)
    biot = round_significant(draw_log_uniform(rng, 0.3, 30) / height)
    wave_vectors = np.pi * rng.integers(1, 5, (3, len(names) - 1)) / region.sides[:-1] * [[0], [1], [1]]
    scaled_flux = round_significant(1 / compute_layered_transfer(height, 0, 0, layers, biot))
    weights = scaled_flux * np.array([1, draw_uniform(rng, 0.3, 0.6), draw_uniform(rng, -0.4, 0.4)])
    pattern = " + ".join(
        "*".join([f"({weight})", *(f"cos({k}*{name})" for k, name in zip(vector, "XY", strict=False) if k)])
        for weight, vector in zip(weights, wave_vectors, strict=True)
    )
    inflow = f"k*rise/{region.length}*({pattern})"
    conditions = {region.boundaries[-2]: conductor.format_cooling_condition(biot), "boundary": "dn(T) = 0"}
    if is_transient:
        resistance = sum(thickness / conductivity for thickness, conductivity, _ in layers)
        conductor.add_time(height * resistance * draw_log_uniform(rng, 0.3, 5))
        period = round_significant(conductor.time.duration / rng.uniform(1, 4))
        frequency = 2 * np.pi * conductor.time.time_scale / period
        inflow += f"*sin(2*pi*t/{period})"
        conditions[conductor.time.initial_key] = "T = base"
    conditions[region.boundaries[-1]] = f"{conductivities[-1]}*k*dn(T) = {inflow}"

    def compute_amplitude(wavenumber, z, t=None):
        def compute_transform(s):
            return compute_layered_transfer(z[:, None], s, wavenumber, layers, biot) * frequency / (s**2 + frequency**2)

        if t is None:
            return compute_layered_transfer(z, 0, wavenumber, layers, biot)
        return invert_laplace(compute_transform, t)

    def compute_profile(*coordinates):
        lateral_point = np.array(coordinates[: len(names) - 1])
        return sum(
            weight
            * np.cos(vector[:, None] * lateral_point).prod(axis=0)
            * compute_amplitude(np.linalg.norm(vector), *coordinates[len(names) - 1 :])
            for weight, vector in zip(weights, wave_vectors, strict=True)
        )

    interfaces = [region.to_coordinate(-1, level) for level in np.cumsum(thicknesses[:-1])]
    equation = conductor.format_equation(
        f"k*{format_layers(names[-1], interfaces, conductivities)}*grad(T)",
        f"capacity*{format_layers(names[-1], interfaces, capacities)}",
    )
    return conductor.build_profile_part(equation, conditions, compute_profile)


def draw_plume(rng, names, *, is_continuous=False):
    """A spill or a leak at a point in uniform flow, in metres and days, with Péclet numbers of 20 to 200."""
    dimension = len(names)
    sides = [1, draw_uniform(rng, 0.2, 0.5), draw_uniform(rng, 0.03, 0.1)][:dimension]
    region = PartRegion(rng, names, sides, min_length=30, max_length=2000)
    velocity = draw_log_uniform(rng, 0.01, 3)
    dispersion = round_significant(velocity * region.length / draw_log_uniform(rng, 20, 200))
    peclet = velocity * region.length / dispersion
    ratios = [draw_log_uniform(rng, 0.05, 0.3), draw_log_uniform(rng, 0.005, 0.05)]
    slabs = [Slab(side, diffusivity=ratio) for side, ratio in zip(sides[1:], ratios, strict=False)]
    source = region.draw_scaled_point(0.25)
    source[0] = draw_uniform(rng, 0.1, 0.3)
    time = TimeRange(region, region.length**2 / dispersion, draw_uniform(rng, 0.4, 1) / peclet)
    decay = round_significant(rng.choice([0, 1]) * rng.uniform(0.3, 2) / time.duration)
    strength = draw_log_uniform(rng, 0.1, 1e4)
    definitions = {"v": velocity, "D": dispersion, "decay": decay, "strength": strength}
    builder = PartBuilder(region, ["c"], definitions)
    builder.time = time

    def compute_concentration(x, *coordinates):
        *transverse_point, t = coordinates

        def compute_response(lags):
            response = compute_advected_response(x, lags, source[0], peclet) * np.exp(-decay * time.time_scale * lags)
            for slab, coordinate, position in zip(slabs, transverse_point, source[1:], strict=True):
                response *= slab.compute_point_response(coordinate, lags, position)
            return strength / region.length**dimension * response

        return time.time_scale * integrate_over_lags(compute_response, t) if is_continuous else compute_response(t)

    transverse_terms = (f"{slab.diffusivity}*c_{name}{name}" for slab, name in zip(slabs, names[1:], strict=True))
    release = f"strength*{region.format_delta(source)}{'' if is_continuous else '*delta(t)'}"
    equation = f"c_t + v*c_x = D*(c_xx + {' + '.join(transverse_terms)}) - decay*c + {release}"
    conditions = {time.initial_key: "c = 0", region.boundaries[0]: "c = 0", "boundary": "dn(c) = 0"}
    return builder.build_function_part([equation], conditions, compute_concentration)


def draw_partial_well(rng):
    """A pumping test in r and z, with a partially penetrating well in an anisotropic confined aquifer."""
    thickness = draw_uniform(rng, 5, 60)
    well_radius = draw_uniform(rng, 0.05, 0.3)
    k = draw_log_uniform(rng, 1e-6, 1e-3)
    storage = draw_log_uniform(rng, 1e-6, 1e-4)
    slab = Slab(thickness, diffusivity=draw_log_uniform(rng, 0.02, 1))
    duration = round_significant(thickness**2 * storage / k * draw_log_uniform(rng, 1, 1e3), 2)
    # The drawdown at this distance is below exp(−25) of that at the well.
    outer_radius = round_significant(11 * np.sqrt(k / storage * duration), 2)
    screen_bottom = round_significant(thickness * rng.uniform(0.05, 0.5))
    screen_top = round_significant(screen_bottom + thickness * rng.uniform(0.1, 0.45))
    screen_length = screen_top - screen_bottom
    rate = round_significant(k * screen_length * draw_log_uniform(rng, 0.5, 10))
    initial_head = float(rng.choice([0, 35, 420]))
    arguments = {
        "fields": ["h"],
        "equations": [f"Ss*h_t = K*(h_rr + h_r/r) + {slab.diffusivity}*K*h_zz"],
        "domain": {
            "r": {"range": [well_radius, outer_radius], "scale": "log"},
            "z": [0, thickness],
            "t": [0, duration],
        },
        "define": {"K": k, "Ss": storage, "Q": rate},
        "conditions": {
            "t = 0": f"h = {initial_head}",
            f"r = {well_radius} and z > {screen_bottom} and z < {screen_top}": (
                f"2*pi*r*({screen_top} - {screen_bottom})*K*h_r = Q"
            ),
            f"r = {outer_radius}": f"h = {initial_head}",
            "boundary": "dn(h) = 0",
        },
    }

    def compute_solution(points):
        r, z, t = points.T

        def compute_response(lags):
            vertical_factor = slab.compute_interval_response(z, lags, screen_bottom, screen_top)
            return compute_well_response(r, lags, well_radius) * vertical_factor

        gradient = rate / (2 * np.pi * well_radius * screen_length * k)
        return initial_head - gradient * integrate_over_lags(compute_response, k / storage * t)[None]

    points = rng.uniform(
        [np.log(well_radius), 0, 0], [np.log(outer_radius), thickness, duration], (TEST_POINT_COUNT, 3)
    )
    points[:, 0] = np.exp(points[:, 0])
    return Part(arguments, points, compute_solution, NUMERICAL_ERROR)
