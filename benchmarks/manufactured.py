"""Random steady linear problems whose solutions are formulas. Each `draw_*` function returns a `Case`."""

import numpy as np
from random_cases import (
    Case,
    Region,
    TransportOperator,
    build_formula_case,
    compute_circle_points,
    draw_coordinate_names,
    draw_layers,
    draw_log_uniform,
    draw_uniform,
    round_significant,
)


def build_manufactured_case(operator, exact):
    equations = [f"{operator('u')} = {operator('exact')}"]
    definitions = operator.definitions | {"exact": exact}
    return build_formula_case(operator.region, {"u": "exact"}, equations, definitions, operator.draw_conditions())


def draw_smooth(rng, names, draw_region=Region):
    region = draw_region(rng, names)
    gaussian = "0"
    if rng.random() < 0.4:
        gaussian, _, _ = region.draw_gaussian(0.01 if len(names) < 3 else 0.1)
    return build_manufactured_case(TransportOperator(region), region.draw_smooth_solution(gaussian))


def draw_boundary_layer(rng, names):
    """An outflow boundary layer, or the boundary layer of a fast reaction."""
    region = Region(rng, names)
    operator = TransportOperator(region, diffusion_only=True)
    rate = draw_log_uniform(rng, 10, 100)
    axis = region.sides.argmax()
    if rng.random() < 0.6:
        operator.velocity[axis] = round_significant(rate * operator.k / region.length)
    else:
        operator.definitions["c"] = round_significant(operator.k * (rate / region.length) ** 2)
    layer = f"(3 + {region.draw_wave(3)})*exp({rate}*({region.scaled_names[axis]} - 1))"
    return build_manufactured_case(operator, region.draw_smooth_solution(layer))


def draw_periodic(rng):
    region = Region(rng, "xy")
    region.is_periodic = True
    region.boundaries = region.boundaries[2:]
    region.domain["x"] = {"range": region.domain["x"], "periodic": True}
    return build_manufactured_case(TransportOperator(region), region.draw_smooth_solution())


def draw_axisymmetric(rng):
    region = Region(rng, "rz", offset=False)
    region.definitions["R"] = f"(r/{region.length})^2/{region.sides[0]}"  # so that every formula is even in r
    symmetry_axis = region.boundaries.pop(0)
    operator = TransportOperator(region, diffusion_only=True)
    definitions = operator.definitions | {"k": f"{operator.k}*exp({draw_uniform(rng, 0, 1)}*{region.draw_wave(3)})"}
    format_operator = "diff(k*diff({0}, r), r) + k*diff({0}, r)/r + diff(k*diff({0}, z), z)".format
    equations = [f"{format_operator('u')} = {format_operator('exact')}"]
    conditions = {symmetry_axis: "u_r = 0"} | operator.draw_conditions()
    definitions["exact"] = region.draw_smooth_solution()
    return build_formula_case(region, {"u": "exact"}, equations, definitions, conditions)


def draw_elasticity(rng):
    """Plane stress, with prescribed displacements on at least one side and tractions on the others."""
    region = Region(rng, "xy", aspect=5)
    amplitude = draw_log_uniform(rng, 1e-5, 1e-2)
    definitions = {"E": draw_log_uniform(rng, 1e3, 2e11), "nu": draw_uniform(rng, 0.1, 0.45)}
    for name in ("u0", "v0"):
        definitions[name] = f"{amplitude}*({region.draw_wave(3)} + {region.draw_wave(6)}/3)"
    for stress, u, v in (("s", "u", "v"), ("t", "u0", "v0")):
        definitions[f"{stress}xx"] = f"E/(1 - nu^2)*(diff({u}, x) + nu*diff({v}, y))"
        definitions[f"{stress}yy"] = f"E/(1 - nu^2)*(diff({v}, y) + nu*diff({u}, x))"
        definitions[f"{stress}xy"] = f"E/(2*(1 + nu))*(diff({u}, y) + diff({v}, x))"
    equations = ["div([sxx, sxy]) = div([txx, txy])", "div([sxy, syy]) = div([txy, tyy])"]
    conditions = {}
    for boundary in region.boundaries:
        normal_component = 2 * boundary[0]
        conditions[boundary] = [f"s{normal_component} = t{normal_component}", "sxy = txy"]
    for boundary in rng.choice(region.boundaries, rng.integers(1, 4)):
        conditions[str(boundary)] = ["u = u0", "v = v0"]
    return build_formula_case(region, {"u": "u0", "v": "v0"}, equations, definitions, conditions)


def draw_clamped(rng, names):
    """A clamped beam of varying stiffness or a uniform plate, sometimes on an elastic foundation."""
    region = Region(rng, names, aspect=4)
    foundation_modulus = round_significant(draw_log_uniform(rng, 1, 1e4) / region.length**4)
    foundation_modulus *= rng.random() < 0.5
    if names == "x":
        fourth_order_term = f"diff(exp({region.draw_wave(3)}/2)*diff({{0}}, x, x), x, x)"
    else:
        fourth_order_term = "laplace(laplace({0}))"
    format_operator = f"{fourth_order_term} + {foundation_modulus}*{{0}}".format
    equations = [f"{format_operator('w')} = {format_operator('exact')}"]
    conditions = {"boundary": ["w = exact", "dn(w) = dn(exact)"]}
    return build_formula_case(region, {"w": "exact"}, equations, {"exact": region.draw_smooth_solution()}, conditions)


def draw_coupled(rng):
    """Two diffusing fields that exchange mass, as in a dual-porosity aquifer."""
    region = Region(rng, draw_coordinate_names(rng))
    operator = TransportOperator(region, advection_probability=0)
    ratio = draw_log_uniform(rng, 0.03, 1)
    rate = round_significant(operator.k / region.length**2 * draw_log_uniform(rng, 1, 100))
    definitions = operator.definitions | {"rate": rate}
    for name in ("u0", "v0"):
        definitions[name] = f"2 + {region.draw_wave(3)} + {region.draw_wave(8)}/2"
    equations = [
        f"{operator('u')} + rate*(u - v) = {operator('u0')} + rate*(u0 - v0)",
        f"{ratio}*({operator('v')}) + rate*(v - u) = {ratio}*({operator('v0')}) + rate*(v0 - u0)",
    ]
    u_conditions = operator.draw_conditions("u", "u0")
    v_conditions = operator.draw_conditions("v", "v0")
    conditions = {boundary: [u_conditions[boundary], v_conditions[boundary]] for boundary in u_conditions}
    return build_formula_case(region, {"u": "u0", "v": "v0"}, equations, definitions, conditions)


def draw_layered_slab(rng):
    """Layers and point sources in 1-D. The flux is constant between sources, so the solution is piecewise linear."""
    region = Region(rng, "x")
    operator = TransportOperator(region, diffusion_only=True)
    interfaces, conductivities, conductivity_formula = draw_layers(region, "x", rng.integers(2, 6))
    sources = {}
    for _ in range(rng.integers(3)):
        (position,) = region.to_physical(region.draw_scaled_point(0.05))
        sources[position] = draw_uniform(rng, -30, 30)
    nodes = np.unique([*region.domain["x"], *interfaces, *sources])
    left_inflow = draw_uniform(rng, -10, 10)
    flux = left_inflow + np.cumsum([sources.get(node, 0) for node in nodes[:-1]])
    layer_indices = np.searchsorted(interfaces, nodes[:-1], "right")
    drops = flux * np.diff(nodes) / (operator.k * conductivities[layer_indices])
    u = np.abs(drops).sum() * rng.uniform(-3, 3) - np.cumsum([0, *drops])
    conditions = {}
    for (boundary, condition_type), value, inflow in zip(
        operator.draw_condition_types().items(), u[[0, -1]], (left_inflow, -flux[-1]), strict=True
    ):
        rhs = {"dirichlet": value, "neumann": inflow, "robin": inflow + operator.definitions["h"] * value}
        conditions[boundary] = f"{operator.format_boundary_operator(condition_type, 'u')} = {rhs[condition_type]}"
    source = " + ".join(f"({strength})*delta(x - ({position}))" for position, strength in sources.items()) or "0"
    definitions = operator.definitions | {"k": f"{operator.k}*{conductivity_formula}"}
    points = region.draw_test_points()
    arguments = region.build_problem_arguments("u", [f"{operator('u')} = {source}"], definitions, conditions)
    return Case(arguments, points, {"u": np.interp(points[:, 0], nodes, u)}, 1e-12)


def draw_inclusion(rng, names):
    """A disc or ball of another conductivity in a uniform gradient."""
    region = Region(rng, names, aspect=2)
    dimension = len(names)
    ratio = draw_log_uniform(rng, 0.01, 100)
    operator = TransportOperator(region, diffusion_only=True)
    centre = region.draw_scaled_point(0.35)
    radius = round_significant(region.sides.min() * rng.uniform(0.1, 0.3))
    far_field = " + ".join(
        f"({draw_uniform(rng, -5, 5)})*({x} - {value})" for x, value in zip(region.scaled_names, centre, strict=True)
    )
    definitions = {"r2": f"{region.format_squared_distance(centre)}/{radius}^2", "far": far_field}
    definitions |= operator.definitions
    definitions["k"] = f"{operator.k}*where(r2 < 1, {ratio}, 1)"
    definitions["exact"] = f"far*(1 - ({ratio} - 1)/({ratio} + {dimension - 1})/r2^({dimension}/2))"
    solution = f"where(r2 < 1, far*{dimension}/({ratio} + {dimension - 1}), exact)"
    equations = [f"{operator('u')} = 0"]
    return build_formula_case(region, {"u": solution}, equations, definitions, operator.draw_conditions())


def draw_point_source(rng, names):
    """A well in a regional gradient."""
    region = Region(rng, names, aspect=4)
    operator = TransportOperator(region, diffusion_only=True)
    centre = region.draw_scaled_point()
    strength = draw_log_uniform(rng, 0.01, 100)
    squared_distance = region.format_squared_distance(centre)
    green_function = f"-log{squared_distance}" if len(names) == 2 else f"1/sqrt{squared_distance}"
    gradient = draw_uniform(rng, -2, 2)
    exact = f"{strength}/(4*pi*k*{region.length}^{len(names) - 2})*({green_function} + ({gradient})*X)"
    equations = [f"{operator('u')} = {strength}*{region.format_delta(centre)}"]
    definitions = operator.definitions | {"exact": exact}
    return build_formula_case(region, {"u": "exact"}, equations, definitions, operator.draw_conditions())


def draw_wedge(rng):
    """r^a cos(aθ), which is zero on both sides of a re-entrant corner. The branch cut lies in the missing sector."""
    region = Region(rng, "xy", aspect=1)
    opening = draw_uniform(rng, 1.15, 1.9)
    angle = draw_uniform(rng, 0, 6.28)
    arc = compute_circle_points(angle + np.pi * opening * np.linspace(-0.5, 0.5, rng.integers(4, 8)))
    region.add_shape("outline", [[0.5, 0.5], *(0.5 + arc / 2)])
    definitions = {
        "along": f"(X - 0.5)*cos({angle}) + (Y - 0.5)*sin({angle})",
        "across": f"(Y - 0.5)*cos({angle}) - (X - 0.5)*sin({angle})",
        "exact": f"{region.format_squared_distance([0.5, 0.5])}^(0.5/{opening})*cos(atan2(across, along)/{opening})",
    }
    return build_formula_case(region, {"u": "exact"}, ["laplace(u) = 0"], definitions, {"outline": "u = exact"})
