"""Families of the `parts` study with closed-form solutions: edges, inclusions, holes and elasticity.

None has a manufactured source. Each satisfies the physical condition on the surface that causes its singularity, and
takes the data for the remote faces from the solution.
"""

import numpy as np
from parts import Conductor, PartBuilder, PartRegion, draw_contrast, draw_thin_side
from random_cases import draw_log_uniform, draw_uniform, round_significant
from scipy.linalg import expm

_WEDGE_CONDITIONS = {"dirichlet": "T = base", "neumann": "dn(T) = 0"}


def build_wedge_part(conductor, apex, bisector, opening, face_types, conditions):
    """Return the part whose solution is r^a sin(aθ) or r^a cos(aθ) times a smooth factor, about an edge along z.

    Args:
        conductor: The material and the region.
        apex: The scaled X and Y of the edge.
        bisector: The angle from the X axis to the middle of the wedge. The branch cut is opposite to it.
        opening: The wedge's angle, as a multiple of π.
        face_types: "dirichlet" or "neumann", for the faces at θ = 0 and θ = `opening` π.
        conditions: The conditions on those two faces.
    """
    region = conductor.region
    rng = region.rng
    exponent = f"({1 if face_types[0] == face_types[1] else 0.5}/{opening})"
    angular_function = "sin" if face_types[0] == "dirichlet" else "cos"
    definitions = {
        "along": f"(X - {apex[0]})*cos({bisector}) + (Y - {apex[1]})*sin({bisector})",
        "across": f"(Y - {apex[1]})*cos({bisector}) - (X - {apex[0]})*sin({bisector})",
        "r2": f"(X - {apex[0]})^2 + (Y - {apex[1]})^2",
        "singular": f"r2^({exponent}/2)*{angular_function}({exponent}*(atan2(across, along) + {opening}*pi/2))",
    }
    if conductor.time:
        scaled_time = f"t/{conductor.time.time_scale}"
        initial_age = round_significant(conductor.time.duration / conductor.time.time_scale / rng.uniform(1, 5))
        definitions["age"] = f"{initial_age} + {scaled_time}"
        factor = f"({initial_age}/age)^({exponent} + 1)*exp(-r2/(4*age))/(4*{initial_age})^({exponent}/2)"
        if "z" in region.names:
            wavenumber = draw_uniform(rng, 2, 8)
            factor += f"*(1 + exp(-{wavenumber}^2*{scaled_time})*cos({wavenumber}*Z + {draw_uniform(rng, 0, 6.28)}))"
        conditions[conductor.time.initial_key] = "T = exact"
    else:
        slope, curvature = (draw_uniform(rng, -1, 1) for _ in range(2))
        factor = f"(1 + ({slope})*Z + ({curvature})*(Z^2 - r2/(2*{exponent} + 2)))"
    conductor.definitions |= definitions | {"exact": f"base + rise*singular*{factor}"}
    if "z" in region.names and rng.random() < 0.5:
        conditions |= {f"z = {bound}": "k*dn(T) = k*normal(z)*diff(exact, z)" for bound in region.domain["z"]}
    conditions["boundary"] = "T = exact"
    return conductor.build_formula_part([conductor.format_equation()], conditions, ["exact"])


def draw_reentrant_edge(rng, names, *, is_transient=False):
    """An L-shaped section. The exponent is 2/3, or 1/3 where the two inner faces have different conditions."""
    region = PartRegion(rng, names)
    conductor = Conductor(region)
    width, height = region.sides[:2]
    apex = region.draw_scaled_point(0.25)[:2]
    if is_transient:
        conductor.add_time(min(width, height) ** 2 * draw_log_uniform(rng, 0.02, 0.2))
    region.add_shape("outline", [[0, 0], [width, 0], [width, apex[1]], apex, [apex[0], height], [0, height]])
    face_types = [("dirichlet", "dirichlet"), ("neumann", "neumann"), ("dirichlet", "neumann")][
        rng.choice(3, p=[0.4, 0.4, 0.2])
    ]
    x, y = region.to_physical(apex)
    keys = [f"x = {x} and y > {y}", f"y = {y} and x > {x}"]
    conditions = {key: _WEDGE_CONDITIONS[face_type] for key, face_type in zip(keys, face_types, strict=True)}
    return build_wedge_part(conductor, apex, "5*pi/4", 1.5, face_types, conditions)


def draw_notch(rng):
    """A V-notch of 10 to 60 degrees, cut through a block."""
    region = PartRegion(rng, "xyz")
    tip = (region.sides[:2] * [rng.uniform(0.4, 0.6), rng.uniform(0.4, 0.8)]).round(4)
    opening = draw_uniform(rng, 1.67, 1.94)
    depth = 1.1 * (region.sides[1] - tip[1])
    half_width = depth * np.tan((2 - opening) * np.pi / 2)
    region.add_shape("notch", tip + np.array([[0, 0], [half_width, depth], [-half_width, depth]]))
    face_type = str(rng.choice(list(_WEDGE_CONDITIONS)))
    conditions = {"notch": _WEDGE_CONDITIONS[face_type]}
    return build_wedge_part(Conductor(region), tip, "3*pi/2", opening, (face_type, face_type), conditions)


def draw_strip_contact(rng):
    """A Dirichlet-Neumann junction along a straight line on a flat face."""
    region = PartRegion(rng, "xyz")
    position = region.draw_scaled_point(0.25)[0]
    x, y = region.to_physical([position, 0])
    conditions = {f"y = {y} and x >= {x}": "T = base", f"y = {y} and x < {x}": "dn(T) = 0"}
    return build_wedge_part(Conductor(region), [position, 0], "pi/2", 1, ("dirichlet", "neumann"), conditions)


def draw_disc_contact(rng):
    """Weber's isothermal disc on an insulated face: a Dirichlet-Neumann junction along a circle."""
    region = PartRegion(rng, "xyz")
    conductor = Conductor(region)
    centre = region.draw_scaled_point(0.35)[:2]
    radius = round_significant(region.sides[:2].min() * draw_log_uniform(rng, 0.05, 0.3))
    rim_distances = " + ".join(f"sqrt((distance {sign} {radius})^2 + Z^2)" for sign in "+-")
    conductor.definitions |= {
        "distance": f"sqrt((X - {centre[0]})^2 + (Y - {centre[1]})^2)",
        "exact": f"base + rise*2/pi*asin(2*{radius}/({rim_distances}))",
    }
    conditions = dict.fromkeys(region.boundaries, "T = exact")
    contact_face = region.boundaries[4]
    del conditions[contact_face]
    conditions[f"{contact_face} and {region.format_ball(centre, radius)}"] = "T = base + rise"
    conditions["boundary"] = "dn(T) = 0"
    return conductor.build_formula_part([conductor.format_equation()], conditions, ["exact"])


def compute_shell_coefficients(radii, conductivities, dimension):
    """Return A and B of (A + B/r^dimension) r cos θ in each concentric shell, innermost first. The outermost A is 1."""
    coefficients = [np.array([1.0, 0.0])]
    for index, radius in enumerate(radii):
        inner, outer = (
            np.array([[1, radius**-dimension], [k, k * (1 - dimension) * radius**-dimension]])
            for k in conductivities[index : index + 2]
        )
        coefficients.append(np.linalg.solve(outer, inner @ coefficients[-1]))
    return np.array(coefficients) / coefficients[-1][0]


def draw_inclusion(rng, dimension, *, is_coated=False):
    """A sphere (`dimension` 3) or a fibre along z (2) in a uniform gradient. A coating is thin."""
    region = PartRegion(rng, "xyz")
    conductor = Conductor(region)
    centre = region.draw_scaled_point(0.4)[:dimension]
    radii = [round_significant(region.sides[:dimension].min() * rng.uniform(0.1, 0.35))]
    if is_coated:
        radii.insert(0, round(radii[0] * (1 - 2 * draw_thin_side(rng)), 6))
    conductivities = [*(draw_contrast(rng) for _ in radii), 1]
    offsets = [f"({name} - {value})" for name, value in zip("XYZ", centre, strict=False)]
    far_field = " + ".join(f"({draw_uniform(rng, -1, 1)})*{offset}" for offset in offsets)
    axial_field = f"({draw_uniform(rng, -1, 1)})*Z" if dimension == 2 else "0"
    distance_power = f"({' + '.join(f'{offset}^2' for offset in offsets)})^({dimension}/2)"
    solutions = [
        f"base + rise*({axial_field} + ({far_field})*({a}{f' + ({b})/{distance_power}' if b else ''}))"
        for a, b in compute_shell_coefficients(radii, conductivities, dimension)
    ]

    def format_shells(values):
        branches = "".join(
            f"where({region.format_ball(centre, radius)}, {value}, "
            for radius, value in zip(radii, values[:-1], strict=True)
        )
        return f"{branches}{values[-1]}{')' * len(radii)}"

    conductor.definitions |= {"outside": solutions[-1], "exact": format_shells(solutions)}
    conditions = {"boundary": "k*dn(T) = k*dn(outside)"}
    conditions |= dict.fromkeys(region.boundaries[4:], "T = exact" if dimension == 2 else "T = outside")
    equation = conductor.format_equation(f"k*{format_shells(conductivities)}*grad(T)")
    return conductor.build_formula_part([equation], conditions, ["exact"])


def draw_drilled_block(rng, *, is_nonlinear=False):
    """A coolant channel through a block.

    If `is_nonlinear`, the conductivity is exponential in T and the wall is isothermal. Kirchhoff's transform then
    gives the solution.
    """
    region = PartRegion(rng, "xyz")
    conductor = Conductor(region)
    centre = region.draw_scaled_point(0.3)[:2]
    radius = round_significant(region.sides[:2].min() * draw_log_uniform(rng, 0.02, 0.25))
    region.add_shape("channel", centre=centre, radius=radius)
    biot = np.inf if is_nonlinear else draw_log_uniform(rng, 0.3 / radius, 100 / radius)
    resistance = 1 / (biot * radius)
    # The logarithm dominates the dipole, so that the potential is positive.
    dipole = f"({draw_uniform(rng, -0.4, 0.4)})*(X - {centre[0]})*(1 + ({(resistance - 1) / (resistance + 1)})/r2)"
    conductor.definitions |= {
        "r2": f"((X - {centre[0]})^2 + (Y - {centre[1]})^2)/{radius}^2",
        "potential": f"(log(r2)/2 + {resistance} + {dipole})*(1 + ({draw_uniform(rng, -0.8, 0.8)})*Z)/3",
    }
    profile, flux = "potential", "k*grad(T)"
    if is_nonlinear:
        exponent = draw_uniform(rng, 1, 3)
        profile = f"log(1 + (exp({exponent}) - 1)*potential)/{exponent}"
        flux = f"k*exp({exponent}*(T - base)/rise)*grad(T)"
    conductor.definitions["exact"] = f"base + rise*{profile}"
    conditions = {"channel": conductor.format_cooling_condition(biot), "boundary": "T = exact"}
    if not is_nonlinear:
        conditions |= dict.fromkeys(region.boundaries[4:], "k*dn(T) = k*dn(exact)")
    return conductor.build_formula_part([conductor.format_equation(flux)], conditions, ["exact"])


def draw_dipping_aquifer(rng):
    """A point sink in dipping beds, where the conductivity is a full tensor."""
    sides = [1, draw_uniform(rng, 0.5, 1), draw_uniform(rng, 0.1, 0.4)]
    region = PartRegion(rng, "xyz", sides, min_length=20, max_length=500)
    k = draw_log_uniform(rng, 1e-6, 1e-3)
    dip = np.radians(rng.uniform(5, 40))
    bedding_normal = np.array([np.sin(dip), 0, np.cos(dip)])
    tensor = (np.eye(3) - (1 - draw_log_uniform(rng, 0.02, 0.3)) * np.outer(bedding_normal, bedding_normal)).round(5)
    sink = region.draw_scaled_point(0.25)
    offsets = [f"({name} - {value})" for name, value in zip("XYZ", sink, strict=True)]
    quadratic_form = " + ".join(
        f"({value})*{offsets[row]}*{offsets[column]}"
        for (row, column), value in np.ndenumerate(np.linalg.inv(tensor) * np.linalg.det(tensor))
        if value
    )
    definitions = {
        "K": k,
        "Q": round_significant(k * region.length * draw_log_uniform(rng, 0.1, 3)),
        "regional": f"{rng.choice([0, 35, 420])} + ({draw_uniform(rng, -0.002, 0.002)})*{region.length}*X",
        "exact": f"regional - Q/(4*pi*K*{region.length}*sqrt({quadratic_form}))",
    }
    flux = ", ".join(
        " + ".join(f"({value})*K*h_{name}" for name, value in zip("xyz", row, strict=True) if value) for row in tensor
    )
    equation = f"div([{flux}]) = Q*{region.format_delta(sink)}"
    builder = PartBuilder(region, ["h"], definitions)
    return builder.build_formula_part([equation], {"boundary": "h = exact"}, ["exact"])


class ElasticSolid(PartBuilder):
    """Isotropic linear elasticity for the displacements u, v and w, with a stress named `load`."""

    STRESS_ROWS = ("[sxx, sxy, sxz]", "[sxy, syy, syz]", "[sxz, syz, szz]")
    EQUATIONS = tuple(f"div({row}) = 0" for row in STRESS_ROWS)

    def __init__(self, region):
        self.modulus = draw_log_uniform(region.rng, 1e9, 2e11)
        self.poisson_ratio = draw_uniform(region.rng, 0.15, 0.45)
        self.load = round_significant(self.modulus * draw_log_uniform(region.rng, 1e-5, 1e-3))
        definitions = {"E": self.modulus, "nu": self.poisson_ratio, "load": self.load}
        definitions |= {"mu": "E/(2*(1 + nu))", "lame": "2*mu*nu/(1 - 2*nu)"}
        dilatation = "(diff(u, x) + diff(v, y) + diff(w, z))"
        for field, name in zip("uvw", "xyz", strict=True):
            definitions[f"s{name}{name}"] = f"lame*{dilatation} + 2*mu*diff({field}, {name})"
        definitions["sxy"] = "mu*(diff(u, y) + diff(v, x))"
        definitions["sxz"] = "mu*(diff(u, z) + diff(w, x))"
        definitions["syz"] = "mu*(diff(v, z) + diff(w, y))"
        super().__init__(region, ["u", "v", "w"], definitions)

    def format_pressure_conditions(self, pressure):
        return [
            f"dot({row}, [normal(x), normal(y), normal(z)]) = -({pressure})*normal({name})"
            for row, name in zip(self.STRESS_ROWS, "xyz", strict=True)
        ]

    def format_symmetry_conditions(self):
        """Return the conditions that make the three lower faces planes of symmetry."""
        conditions = (["u = 0", "sxy = 0", "sxz = 0"], ["sxy = 0", "v = 0", "syz = 0"], ["sxz = 0", "syz = 0", "w = 0"])
        return {
            f"{name} = {low}": equations
            for name, low, equations in zip("xyz", self.region.lower, conditions, strict=True)
        }


def draw_thick_cylinder(rng):
    """A quarter of Lamé's pressurised cylinder, stretched along its axis."""
    region = PartRegion(rng, "xyz", [1, 1, draw_uniform(rng, 0.3, 1)])
    solid = ElasticSolid(region)
    bore = round(1 - draw_log_uniform(rng, 0.05, 0.8), 3)
    region.add_shape("outline", centre=[0, 0], radius=1)
    region.add_shape("bore", centre=[0, 0], radius=bore)
    solid.definitions |= {
        "strain": f"{draw_uniform(rng, 0.3, 2)}*load/E",
        "mean_stress": f"load*{bore}^2/(1 - {bore}^2)",
        "stretch": "(mean_stress - lame*strain)/(2*(lame + mu)) + mean_stress/(2*mu*(X^2 + Y^2))",
    }
    solutions = [f"{region.length}*{profile}" for profile in ("stretch*X", "stretch*Y", "strain*Z")]
    conditions = solid.format_symmetry_conditions() | {
        f"z = {region.upper[2]}": ["sxz = 0", "syz = 0", f"w = strain*{region.to_length(region.sides[2])}"],
        "bore": solid.format_pressure_conditions("load"),
        "outline": solid.format_pressure_conditions("0"),
    }
    return solid.build_formula_part(list(solid.EQUATIONS), conditions, solutions)


def draw_spherical_cavity(rng):
    """An octant of a block with a spherical cavity, under remote tension along z: Southwell's solution."""
    region = PartRegion(rng, "xyz")
    solid = ElasticSolid(region)
    radius = round_significant(region.sides.min() * rng.uniform(0.1, 0.6))
    region.add_shape("cavity", centre=[0, 0, 0], radius=radius)
    solid.definitions |= {
        "R2": "X^2 + Y^2 + Z^2",
        "decay3": f"({radius}^2/R2)^1.5/(7 - 5*nu)",
        "decay5": f"({radius}^2/R2)^2.5/(7 - 5*nu)",
        "radial": "-2*nu/(1 + nu) + (5*nu - 6)*decay3 + 3*decay5 + 15*Z^2/R2*(decay3 - decay5)",
        "axial": "2 + 10*(1 - 2*nu)*decay3 + 6*decay5",
    }
    solutions = [f"{region.length}*load/(4*mu)*{profile}" for profile in ("radial*X", "radial*Y", "(radial + axial)*Z")]
    conditions = solid.format_symmetry_conditions() | {
        "cavity": solid.format_pressure_conditions("0"),
        "boundary": [f"{field} = {solution}" for field, solution in zip("uvw", solutions, strict=True)],
    }
    return solid.build_formula_part(list(solid.EQUATIONS), conditions, solutions)


def draw_plate_bending(rng):
    """Navier's simply supported thin plate under a sinusoidal pressure, as a 3-D solid. Low-order elements lock."""
    region = PartRegion(rng, "xyz", [1, draw_uniform(rng, 0.4, 1), draw_thin_side(rng)])
    solid = ElasticSolid(region)
    thickness = region.sides[2]
    wavenumbers = np.pi * rng.integers(1, 3, 2) / region.sides[:2]
    k = np.linalg.norm(wavenumbers)
    mu = 1 / (2 * (1 + solid.poisson_ratio))
    lame = 2 * mu * solid.poisson_ratio / (1 - 2 * solid.poisson_ratio)
    stiffness = lame + 2 * mu
    # d/dZ of the amplitudes of the in-plane and normal displacements and of the shear and normal stresses, for E = 1.
    system_matrix = np.array(
        [
            [0, -k, 1 / mu, 0],
            [k * lame / stiffness, 0, 0, 1 / stiffness],
            [k**2 * (stiffness - lame**2 / stiffness), 0, 0, -k * lame / stiffness],
            [0, 0, k, 0],
        ]
    )
    # This pressure keeps the bending stress near `load`.
    pressure = round_significant(solid.load * (k * thickness) ** 2 / 6)
    bottom_displacements = np.linalg.solve(expm(system_matrix * thickness)[2:, :2], [0, -pressure / solid.modulus])

    def compute_displacements(x, y, z):
        in_plane, normal = region.length * (expm(system_matrix * z[:, None, None])[:, :2, :2] @ bottom_displacements).T
        a, b = wavenumbers
        return [
            in_plane * a / k * np.cos(a * x) * np.sin(b * y),
            in_plane * b / k * np.sin(a * x) * np.cos(b * y),
            normal * np.sin(a * x) * np.sin(b * y),
        ]

    conditions = {boundary: ["sxx = 0", "v = 0", "w = 0"] for boundary in region.boundaries[:2]}
    conditions |= {boundary: ["u = 0", "syy = 0", "w = 0"] for boundary in region.boundaries[2:4]}
    conditions[region.boundaries[4]] = ["sxz = 0", "syz = 0", "szz = 0"]
    top_stress = f"-{pressure}*sin({wavenumbers[0]}*X)*sin({wavenumbers[1]}*Y)"
    conditions[region.boundaries[5]] = ["sxz = 0", "syz = 0", f"szz = {top_stress}"]
    return solid.build_function_part(list(solid.EQUATIONS), conditions, compute_displacements)
