"""The random regions and coefficients that all the problem families of `calibration.py` share.

Formulas use the scaled coordinates X, Y, Z: x, y, z measured from the box's corner, in units of its longest side.
docs/method/accuracy.md quotes results by seed, so the order of the random draws must not change, here or in a family.
"""

import re
from typing import NamedTuple

import numpy as np
import sympy
from matplotlib.path import Path as Polygon

TEST_POINT_COUNT = 300


class Case(NamedTuple):
    problem_arguments: dict  # keyword arguments for probpde.Problem
    points: np.ndarray
    exact: dict  # each field's values at the points
    reference_error: float  # RMS, as a fraction of the field's standard deviation


def round_significant(value, digits=3):
    return float(f"{value:.{digits}g}")


def draw_uniform(rng, low, high):
    return round_significant(rng.uniform(low, high))


def draw_log_uniform(rng, low, high):
    return round_significant(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_coordinate_names(rng):
    """Return "x" or "xy"."""
    return "xy"[: rng.integers(1, 3)]


def compile_formula(formula, definitions, coordinate_names):
    """Return `formula` as a NumPy function of the coordinates. A definition may use only earlier ones."""

    def rewrite_predicate(match):
        return f"where(And({match[1].replace(' and ', ',')})"

    namespace = {"where": lambda predicate, if_true, if_false: sympy.Piecewise((if_true, predicate), (if_false, True))}
    for name, text in (definitions | {"result": formula}).items():
        text = re.sub(r"where\(([^,]*)", rewrite_predicate, str(text))
        namespace[name] = sympy.sympify(text, dict(namespace))
    compiled = sympy.lambdify(sympy.symbols(list(coordinate_names)), namespace["result"], "numpy")
    return lambda x: compiled(*x) + np.zeros_like(x[0])


class Region:
    """A box of random aspect ratio, offset and units, with an optional outline and hole."""

    def __init__(self, rng, names, aspect=10, offset=True, *, sides=None, length_range=(1e-3, 1e3)):
        self.rng = rng
        self.names = names
        self.scaled_names = names.upper()
        if sides is None:
            short_sides = [draw_log_uniform(rng, 1 / aspect, 1) ** rng.choice([0.5, 1]) for _ in names[1:]]
            sides = rng.permutation(np.array([*short_sides, 1]).round(2))
        self.sides = np.array(sides, dtype=float)
        self.length = round_significant(draw_log_uniform(rng, *length_range), 2)
        corner = self.length * rng.integers(-5, 6, len(names))
        has_offset = offset and rng.random() < 0.5
        self.corner = corner * has_offset
        self.lower = self.to_physical(0)
        self.upper = self.to_physical(self.sides)
        self.domain = {name: [low, high] for name, low, high in zip(names, self.lower, self.upper, strict=True)}
        self.definitions = {name.upper(): f"({name} - ({low}))/{self.length}" for name, (low, _) in self.domain.items()}
        self.boundaries = [f"{name} = {bound}" for name, bounds in self.domain.items() for bound in bounds]
        self.shape_arguments = {}
        self.containment_tests = []
        self.is_periodic = False

    def to_physical(self, scaled_point):
        """`scaled_point` is one value for all the axes, or a value for each of the first few."""
        corner = self.corner[: len(scaled_point)] if np.ndim(scaled_point) else self.corner
        point = corner + self.length * np.asarray(scaled_point)
        return [round_significant(coordinate, 10) + 0.0 for coordinate in point]

    def to_scaled(self, points):
        return (points - self.corner) / self.length

    def draw_scaled_point(self, margin=0.15):
        return (self.sides * self.rng.uniform(margin, 1 - margin, len(self.sides))).round(4)

    def format_squared_distance(self, scaled_point):
        terms = (f"({name} - {value})^2" for name, value in zip(self.scaled_names, scaled_point, strict=True))
        return f"({' + '.join(terms)})"

    def format_delta(self, scaled_point):
        point = self.to_physical(scaled_point)
        offsets = (f"{name} - ({value})" for name, value in zip(self.names, point, strict=True))
        return f"delta({', '.join(offsets)})"

    def add_shape(self, name, polygon=None, centre=None, radius=None):
        """Add the outline or a hole, given in scaled coordinates. In 3-D, a planar shape is extruded along z."""
        is_outline = name == "outline"
        if polygon is None:
            centre = self.to_physical(centre)
            radius = round_significant(radius * self.length, 10)
            shape = {"ball": {"centre": centre, "radius": radius}}
            self.containment_tests.append(
                lambda x: (np.linalg.norm(x[:, : len(centre)] - centre, axis=1) < radius) == is_outline
            )
        else:
            shape = {"polygon": [self.to_physical(vertex) for vertex in polygon]}
            self.containment_tests.append(lambda x: Polygon(shape["polygon"]).contains_points(x[:, :2]) == is_outline)
        if is_outline:
            self.shape_arguments["outline"] = shape
            self.boundaries = [name]
        else:
            self.shape_arguments["holes"] = {name: shape}
            self.boundaries = [*self.boundaries, name]

    def is_inside(self, points):
        mask = np.ones(len(points), bool)
        for contains in self.containment_tests:
            mask &= contains(points)
        return mask

    def draw_test_points(self):
        points = self.rng.uniform(self.lower, self.upper, (20 * TEST_POINT_COUNT, len(self.names)))
        return points[self.is_inside(points)][:TEST_POINT_COUNT]

    def build_problem_arguments(self, fields, equations, definitions, conditions):
        return {
            "fields": list(fields),
            "equations": equations,
            "domain": self.domain,
            "conditions": conditions,
            "define": self.definitions | definitions,
            **self.shape_arguments,
        }

    def draw_wave(self, max_radians):
        """Return the formula of a plane wave whose phase changes by up to `max_radians` along each side."""
        rng = self.rng
        wavenumbers = [
            round_significant(rng.choice([-1, 1]) * rng.uniform(0.2, 1) * max_radians / side) for side in self.sides
        ]
        if self.is_periodic:
            wavenumbers[0] = f"{rng.integers(1, 2 + max_radians // 4)}*2*pi/{self.sides[0]}"
        phase = " + ".join(f"({number})*{name}" for number, name in zip(wavenumbers, self.scaled_names, strict=True))
        return f"sin({phase} + {draw_uniform(rng, 0, 6.28)})"

    def draw_gaussian(self, min_width=0.01):
        """Return the formula of a Gaussian with a maximum of 1, its scaled centre and its scaled width."""
        centre = self.draw_scaled_point()
        width = draw_log_uniform(self.rng, min_width, 0.3)
        return f"exp(-{self.format_squared_distance(centre)}/{width}^2)", centre, width

    def draw_smooth_solution(self, extra_term="0"):
        """Return a formula in arbitrary units, sometimes with a large offset like a temperature in kelvin."""
        slow_wave = self.draw_wave(3)
        modulated_wave = f"{draw_uniform(self.rng, 0.1, 1)}*{self.draw_wave(9)}*exp({self.draw_wave(2)}/2)"
        scale = draw_log_uniform(self.rng, 1e-3, 1e3)
        offset = self.rng.choice([0, 0, 3, 100])
        return f"{scale}*({offset} + {slow_wave} + {modulated_wave} + {extra_term})"


def compute_circle_points(angles):
    return np.column_stack([np.cos(angles), np.sin(angles)])


def draw_shaped_region(rng, names):
    """Return a ball, a convex or star-shaped polygon, or a box. The box has a hole, and in 2-D the others may."""
    is_planar = len(names) == 2
    shape_type = rng.choice(["ball", "box", "convex", "star"] if is_planar else ["ball", "box"])
    region = Region(rng, names, aspect=1 if shape_type == "ball" else 3)
    centre = region.sides / 2
    inner_radius = region.sides.min() * 0.4
    if shape_type == "ball":
        region.add_shape("outline", centre=centre, radius=0.5)
    elif shape_type != "box":
        vertex_count = rng.integers(5, 10)
        positions = np.arange(vertex_count) + rng.uniform(-0.25, 0.25, vertex_count) + rng.random()
        vertices = compute_circle_points(2 * np.pi * positions / vertex_count)
        if shape_type == "star":
            vertices[1::2] *= rng.uniform(0.45, 0.7, (vertex_count // 2, 1))
        lower = vertices.min(axis=0)
        scales = region.sides / np.ptp(vertices, axis=0)
        region.add_shape("outline", ((vertices - lower) * scales).round(4))
        centre = -lower * scales
        inner_radius = scales.min() * (0.25 if shape_type == "star" else 0.5)
    if shape_type == "box" or (is_planar and rng.random() < 0.5):
        radius = draw_uniform(rng, 0.2 * inner_radius, 0.7 * inner_radius)
        centre = (centre + (inner_radius - radius) * rng.uniform(-0.55, 0.55, len(names))).round(4)
        if is_planar and rng.random() < 0.3:
            square = compute_circle_points(np.pi / 2 * (np.arange(4) + rng.random()))
            region.add_shape("hole", (centre + radius * square).round(4))
        else:
            region.add_shape("hole", centre=centre, radius=radius)
    return region


class TransportOperator:
    """The operator -div(k grad u) + v·grad u + c u. With `diffusion_only`, k is constant and v and c are zero."""

    def __init__(self, region, diffusion_only=False, advection_probability=0.5):
        rng = region.rng
        length = region.length
        dimension = len(region.names)
        self.region = region
        self.k = draw_log_uniform(rng, 1e-3, 1e2)
        self.definitions = {"k": self.k, "h": round_significant(self.k / length * draw_log_uniform(rng, 0.5, 50))}
        self.anisotropy = np.ones(dimension)
        self.velocity = np.zeros(dimension)
        if diffusion_only:
            return
        if rng.random() < 0.6:
            self.definitions["k"] = f"{self.k}*exp({draw_uniform(rng, 0.2, 1.2)}*{region.draw_wave(5)})"
        if dimension > 1 and rng.random() < 0.25:
            self.anisotropy[-1] = draw_log_uniform(rng, 0.1, 1)
        if rng.random() < 0.4:
            self.definitions["c"] = round_significant(self.k / length**2 * draw_log_uniform(rng, 0.1, 300))
        if rng.random() < advection_probability:
            direction = rng.normal(size=dimension)
            if rng.random() < 0.5:
                direction *= np.arange(dimension) == region.sides.argmax()
            speed = draw_log_uniform(rng, 0.1, 100) * self.k * self.anisotropy[-1] / length
            velocity = speed * direction / np.linalg.norm(direction)
            self.velocity = np.array([round_significant(component) for component in velocity])

    def format_flux(self, u):
        if self.anisotropy[-1] == 1:
            return f"k*grad({u})"
        components = (f"{ratio}*k*diff({u}, {x})" for ratio, x in zip(self.anisotropy, self.region.names, strict=True))
        return f"[{', '.join(components)}]"

    def format_inflow(self, u):
        if self.anisotropy[-1] == 1:
            return f"k*dn({u})"
        normal = ", ".join(f"normal({name})" for name in self.region.names)
        return f"dot({self.format_flux(u)}, [{normal}])"

    def __call__(self, u):
        """Return the formula of the operator applied to `u`."""
        terms = [f"-diff(k*diff({u}, x), x)" if self.region.names == "x" else f"-div({self.format_flux(u)})"]
        terms += [f"({v})*diff({u}, {x})" for v, x in zip(self.velocity, self.region.names, strict=True) if v]
        if "c" in self.definitions:
            terms.append(f"c*{u}")
        return " + ".join(terms)

    def draw_condition_types(self):
        """Return a type of boundary condition for each boundary.

        One boundary is not Neumann. With advection it is upstream, or else the problem is nearly singular.
        """
        rng = self.region.rng
        boundaries = self.region.boundaries
        types = rng.choice(["dirichlet", "dirichlet", "neumann", "robin"], len(boundaries))
        condition_types = dict(zip(boundaries, types, strict=True))
        constrained_index = rng.integers(len(boundaries))
        if self.velocity.any():
            inward_speeds = np.outer(self.velocity[int(self.region.is_periodic) :], [1, -1])
            constrained_index = 0 if "outline" in boundaries else inward_speeds.argmax()
        condition_types[boundaries[constrained_index]] = rng.choice(["dirichlet", "dirichlet", "robin"])
        return condition_types

    def format_boundary_operator(self, condition_type, u):
        inflow = self.format_inflow(u)
        return {"dirichlet": u, "neumann": inflow, "robin": f"{inflow} + h*{u}"}[condition_type]

    def format_condition(self, condition_type, u, exact):
        """Return the boundary condition on `u` that the solution `exact` satisfies."""
        return " = ".join(self.format_boundary_operator(condition_type, name) for name in (u, exact))

    def draw_conditions(self, u="u", exact="exact"):
        return {
            boundary: self.format_condition(condition_type, u, exact)
            for boundary, condition_type in self.draw_condition_types().items()
        }


def build_formula_case(region, solution_formulas, equations, definitions, conditions):
    """Return the case in which `solution_formulas` gives each field's solution."""
    arguments = region.build_problem_arguments(solution_formulas, equations, definitions, conditions)
    points = region.draw_test_points()
    algebraic_definitions = {name: text for name, text in arguments["define"].items() if "diff" not in str(text)}
    exact = {
        field: compile_formula(formula, algebraic_definitions, region.names)(points.T)
        for field, formula in solution_formulas.items()
    }
    return Case(arguments, points, exact, 1e-12)


def format_layers(name, interfaces, values):
    """Return the formula of the piecewise constant function of the coordinate `name`."""
    branches = "".join(
        f"where({name} < {interface}, {value}, " for interface, value in zip(interfaces, values[:-1], strict=True)
    )
    return f"{branches}{values[-1]}{')' * len(interfaces)}"


def draw_layers(region, name, layer_count):
    """Return interfaces along a coordinate, relative conductivities with contrasts up to 100, and their formula."""
    low, high = region.domain[name]
    depths = np.cumsum(region.rng.uniform(0.1, 1, layer_count))
    fractions = (depths[:-1] / depths[-1]).round(3)
    interfaces = [round_significant(low + (high - low) * fraction, 10) for fraction in fractions]
    conductivities = [draw_log_uniform(region.rng, 0.1, 10) for _ in range(layer_count)]
    return interfaces, np.array(conductivities), format_layers(name, interfaces, conductivities)


def compute_layer_edges(region, interfaces):
    """Return the scaled coordinates of the ends and the interfaces of a 1-D region."""
    return region.to_scaled(np.array([region.lower[0], *interfaces, region.upper[0]]))
