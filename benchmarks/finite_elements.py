"""Random problems with natural corner singularities and boundary layers, and references from scikit-fem.

Every edge and interface is parallel to an axis, so a graded tensor mesh fits them exactly.
"""

from itertools import pairwise

import numpy as np
import skfem
from harness import compute_rms
from random_cases import (
    Case,
    Region,
    TransportOperator,
    compile_formula,
    draw_layers,
    draw_log_uniform,
    draw_uniform,
    round_significant,
)
from scipy.sparse.linalg import splu

# Relative errors of a reference: the floor that rounding sets, where refinement stops, and the largest accepted.
_MIN_REFERENCE_ERROR = 2e-7
_TARGET_REFERENCE_ERROR = 2e-5
_MAX_REFERENCE_ERROR = 1e-4
_COMPARISONS = {"=": np.equal, "<": np.less, ">": np.greater}


class TransportProblem:
    """A transport problem that is not manufactured. Each family modifies it, and then calls `build_case`."""

    def __init__(self, rng, names="xy", aspect=10, advection_probability=0.4):
        self.region = region = Region(rng, names, aspect)
        self.operator = TransportOperator(region, advection_probability=advection_probability)
        self.definitions = self.operator.definitions
        self.condition_types = self.operator.draw_condition_types()
        shortest_side = region.sides.min()
        # For each axis: the coordinates that must be mesh lines, with the scaled size of the adjacent cells.
        self.mesh_lines = [dict.fromkeys(bounds, 1e-2 * shortest_side) for bounds in region.domain.values()]
        self.gaussian_sources = []  # the centre and the scaled width of each
        amplitude = draw_log_uniform(rng, 0.1, 100)
        self.source_scale = amplitude * self.operator.k / (region.length * shortest_side) ** 2
        constant_source = str(round_significant(self.source_scale * rng.uniform(0.5, 5)))
        source_terms = [constant_source] if rng.random() < 0.5 else []
        for _ in range(rng.integers(0 if source_terms else 1, 3)):
            formula, centre, width = region.draw_gaussian()
            strength = self.source_scale * rng.uniform(-2, 5) * (1 + shortest_side / width) ** len(names)
            source_terms.append(f"({round_significant(strength)})*{formula}")
            self.gaussian_sources.append((region.to_physical(centre), width))
        self.definitions["f"] = " + ".join(source_terms)
        # One formula for all the Dirichlet values, since a jump at a corner would have infinite energy.
        self.definitions["g"] = f"{amplitude}*({rng.choice([0, 0, 20])} + {rng.choice([0, 1])}*{region.draw_wave(2)})"
        self.definitions["ambient"] = f"g + ({round_significant(amplitude * rng.uniform(-1, 1))})"
        inflow = round_significant(amplitude * self.operator.k / region.length * rng.uniform(-3, 3))
        self.definitions["q"] = inflow * (rng.random() < 0.5)

    def add_rectangle(self, lower=None, upper=None, cell_size=1e-3):
        """Add mesh lines along a rectangle, random by default. Return its scaled vertices and its predicate."""
        region = self.region
        if lower is None:
            lower = (region.sides * region.rng.uniform(0.1, 0.45, 2)).round(3)
            upper = (region.sides * region.rng.uniform(0.55, 0.9, 2)).round(3)
        left, bottom = region.to_physical(lower)
        right, top = region.to_physical(upper)
        for lines, bounds in zip(self.mesh_lines, [(left, right), (bottom, top)], strict=True):
            for bound in bounds:
                lines.setdefault(bound, cell_size * region.sides.min())
        vertices = [lower, [upper[0], lower[1]], upper, [lower[0], upper[1]]]
        return vertices, f"x > {left} and x < {right} and y > {bottom} and y < {top}"

    def compute_nodes(self, axis, level):
        """Return nodes whose spacing grows geometrically away from the mesh lines and the Gaussian sources."""
        lines = self.mesh_lines[axis]
        length = self.region.length
        lower_half = np.geomspace(1e-11, 0.5, 2000)
        fractions = np.concatenate([[0], lower_half, 1 - lower_half[-2::-1], [1]])
        nodes = [min(lines)]
        for low, high in pairwise(sorted(lines)):
            x = low + (high - low) * fractions
            sizes = [np.full_like(x, 0.25 * length * self.region.sides[axis])]
            sizes += [size * length / level**3 + 1.6 * np.abs(x - line) for line, size in lines.items()]
            sizes += [np.hypot(width * length, 0.7 * (x - centre[axis])) for centre, width in self.gaussian_sources]
            cell_counts = np.cumsum([0, *(level * np.diff(x) / np.min(sizes, axis=0)[1:])])
            node_positions = np.linspace(0, cell_counts[-1], int(cell_counts[-1]) + 2)[1:-1]
            nodes += [*np.interp(node_positions, cell_counts, x), high]
        return np.array(nodes)

    def select_facets(self, mesh, boundary):
        region = self.region
        facets = mesh.boundary_facets()
        if boundary == "outline":
            return facets
        midpoints = mesh.p[:, mesh.facets[:, facets]].mean(axis=1)
        if boundary == "hole":
            return facets[np.all((region.lower < midpoints.T) & (region.upper > midpoints.T), axis=1)]
        selected = np.ones(len(facets), bool)
        for comparison in boundary.split(" and "):
            name, sign, value = comparison.split()
            selected &= _COMPARISONS[sign](midpoints[region.names.index(name)], float(value))
        return facets[selected]

    def build_mesh(self, level):
        """Return quartic triangles, or in 1-D uniform quadratic elements, since grading adds rounding error."""
        if len(self.mesh_lines) == 1:
            nodes = np.linspace(*self.region.domain["x"], int(2000 * level))
            return skfem.MeshLine(nodes), skfem.ElementLineP2()
        mesh = skfem.MeshTri.init_tensor(self.compute_nodes(0, level), self.compute_nodes(1, level))
        centroids = mesh.p[:, mesh.t].mean(axis=1).T
        return mesh.restrict(np.flatnonzero(self.region.is_inside(centroids))), skfem.ElementTriP4()

    def solve_reference(self, coefficients, points, level):
        """Return the finite-element solution at `points`. `coefficients` maps names to functions of the coordinates."""
        mesh, element = self.build_mesh(level)
        anisotropy = self.operator.anisotropy
        velocity = self.operator.velocity

        @skfem.BilinearForm
        def transport_form(u, v, w):
            terms = (u.grad[i] * (anisotropy[i] * w.k * v.grad[i] + velocity[i] * v) for i in range(len(anisotropy)))
            return sum(terms) + self.definitions.get("c", 0) * u * v

        load_form = skfem.LinearForm(lambda v, w: w.f * v)
        basis = skfem.Basis(mesh, element)
        x = np.asarray(basis.global_coordinates())
        matrix = transport_form.assemble(basis, k=coefficients["k"](x))
        rhs = load_form.assemble(basis, f=coefficients["f"](x))
        dirichlet_dofs = np.zeros(0, int)
        for boundary, condition_type in self.condition_types.items():
            facets = self.select_facets(mesh, boundary)
            if condition_type == "dirichlet":
                dirichlet_dofs = np.union1d(dirichlet_dofs, basis.get_dofs(facets).all())
                continue
            facet_basis = skfem.FacetBasis(mesh, element, facets=facets)
            h = self.definitions["h"] if condition_type == "robin" else 0.0
            x = np.asarray(facet_basis.global_coordinates())
            matrix += h * skfem.BilinearForm(lambda u, v, _: u * v).assemble(facet_basis)
            rhs += load_form.assemble(facet_basis, f=h * coefficients["ambient"](x) if h else coefficients["q"](x))
        matrix, rhs, u, free_dofs = skfem.condense(matrix, rhs, x=coefficients["g"](basis.doflocs), D=dirichlet_dofs)
        u[free_dofs] = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve(rhs)
        return basis.probes(points.T) @ u

    def build_case(self):
        """Return the case. Its reference error is the change from the previous mesh, which is an overestimate."""
        region = self.region
        inflow = self.operator.format_inflow("u")
        formulas = {"dirichlet": "u = g", "neumann": f"{inflow} = q", "robin": f"{inflow} = h*(ambient - u)"}
        conditions = {boundary: formulas[condition_type] for boundary, condition_type in self.condition_types.items()}
        arguments = region.build_problem_arguments("u", [f"{self.operator('u')} = f"], self.definitions, conditions)
        coefficients = {
            name: compile_formula(name, arguments["define"], region.names) for name in ("k", "f", "g", "q", "ambient")
        }
        points = region.draw_test_points()
        fine = self.solve_reference(coefficients, points, 1)
        for level in (1.5, 2.2, 3.2):
            coarse = fine
            fine = self.solve_reference(coefficients, points, level)
            error = compute_rms(fine - coarse) / fine.std()
            if error < _TARGET_REFERENCE_ERROR:
                break
        if not error < _MAX_REFERENCE_ERROR:
            raise RuntimeError(f"the reference did not converge: it still changes by {error:.1e}")
        return Case(arguments, points, {"u": fine}, max(float(error), _MIN_REFERENCE_ERROR))


def draw_box(rng, names):
    return TransportProblem(rng, names, advection_probability=0.8).build_case()


def draw_split_face(rng):
    """A Dirichlet condition on part of a face and a Neumann or Robin condition on the rest, as under a dam."""
    problem = TransportProblem(rng, aspect=5, advection_probability=0)
    region = problem.region
    face_index = rng.integers(4)
    face = region.boundaries[face_index]
    axis = 1 - face_index // 2
    split = region.to_physical(region.draw_scaled_point(0.25))[axis]
    del problem.condition_types[face]
    condition_types = rng.permutation(["dirichlet", rng.choice(["neumann", "neumann", "robin"])])
    for sign, condition_type in zip("<>", condition_types, strict=True):
        problem.condition_types[f"{face} and {region.names[axis]} {sign} {split}"] = condition_type
    cell_size = 1e-4 * region.sides.min()
    face_coordinate = float(face.partition("=")[2])
    problem.mesh_lines[axis][split] = cell_size
    problem.mesh_lines[1 - axis][face_coordinate] = cell_size
    return problem.build_case()


def draw_notch(rng):
    """An L shape, or a box with a slot in its top."""
    problem = TransportProblem(rng, aspect=3)
    width, height = problem.region.sides
    left, right, bottom = map(
        round_significant, rng.uniform([0.2, 0.55, 0.3], [0.45, 0.8, 0.7]) * [width, width, height]
    )
    is_slot = rng.random() < 0.5
    vertices, _ = problem.add_rectangle([left, bottom], [right if is_slot else width, height])
    lower_left, lower_right, upper_right, upper_left = vertices
    outline = [[0, 0], [width, 0]]
    if is_slot:
        outline += [[width, height], upper_right]
    outline += [lower_right, lower_left, upper_left, [0, height]]
    problem.region.add_shape("outline", outline)
    problem.condition_types = problem.operator.draw_condition_types()
    return problem.build_case()


def draw_hole(rng):
    problem = TransportProblem(rng, aspect=3)
    vertices, _ = problem.add_rectangle()
    problem.region.add_shape("hole", vertices)
    problem.condition_types = problem.operator.draw_condition_types()
    return problem.build_case()


def draw_jump(rng):
    """Straight layers, or a rectangular block, of another conductivity."""
    problem = TransportProblem(rng, aspect=5, advection_probability=0)
    axis = rng.integers(2)
    if rng.random() < 0.5:
        interfaces, _, factor = draw_layers(problem.region, "xy"[axis], rng.integers(2, 5))
        problem.mesh_lines[axis] |= dict.fromkeys(interfaces, 1e-2 * problem.region.sides.min())
    else:
        _, predicate = problem.add_rectangle()
        factor = f"where({predicate}, {draw_log_uniform(rng, 0.01, 100)}, 1)"
    problem.definitions["k"] = f"{problem.operator.k}*{factor}"
    return problem.build_case()


def draw_patch(rng):
    """Recharge or heating on a rectangle."""
    problem = TransportProblem(rng)
    problem.gaussian_sources = []
    strength = round_significant(problem.source_scale * draw_uniform(rng, 5, 50))
    _, predicate = problem.add_rectangle(cell_size=0.1)
    problem.definitions["f"] = f"where({predicate}, {strength}, 0)"
    return problem.build_case()
