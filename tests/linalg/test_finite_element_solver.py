"""The finite-element linear solver against dense LAPACK, on matrices that NGSolve assembles."""

import functools
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde.errors import SolveError
from probpde.linalg import direct_methods, finite_element_solver, multifrontal
from probpde.linalg.finite_element_solver import UnknownLayout, factorise_matrix
from probpde.linalg.multifrontal import MultifrontalCholesky, MultifrontalLu
from probpde.linalg.nested_dissection import dissect_matrix
from probpde.linalg.vertex_patches import find_vertex_patches
from probpde.numerics import memory, solver_progress

ng = pytest.importorskip("ngsolve")


def make_mesh(dimension, cells_per_side, thickness):
    from ngsolve import meshes

    if dimension == 2:
        return meshes.MakeStructured2DMesh(False, cells_per_side, cells_per_side, mapping=lambda x, y: (x, y**2))
    return meshes.MakeStructured3DMesh(False, cells_per_side, mapping=lambda x, y, z: (x, y**2, thickness * z))


def describe_unknowns(mesh, order):
    """Return the degree and the point of each dof. The degree is the lowest order at which a node has that many."""
    space = ng.H1(mesh, order=order)
    lower_spaces = [ng.H1(mesh, order=lower) for lower in range(1, order)]
    vertices = mesh.ngmesh.Coordinates()
    degrees, points = np.ones(space.ndof, dtype=int), np.zeros((space.ndof, mesh.dim))
    points[: len(vertices)] = vertices
    for node_type in (ng.EDGE, ng.FACE, ng.CELL)[: mesh.dim]:
        for node in mesh.nodes(node_type):
            dofs = list(space.GetDofNrs(node))
            points[dofs] = vertices[[vertex.nr for vertex in node.vertices]].mean(axis=0)
            for lower_space in lower_spaces:
                degrees[dofs[len(lower_space.GetDofNrs(node)) :]] += 1
    return degrees, points


@functools.cache
def assemble_problem(kind, dimension=3, cells_per_side=3, order=3):
    mesh = make_mesh(dimension, cells_per_side, 0.01 if kind == "thin" else 1)
    is_fixed = ng.IfPos(1e-9 - ng.x, 1e3, 0)
    orders = [order]
    if kind in ("elasticity", "floating-elasticity", "stokes", "enclosed-stokes"):
        orders *= dimension
        space = ng.VectorH1(mesh, order=order)
        if "stokes" in kind:
            orders.append(order - 1)
            (u, p), (v, q) = (space * ng.H1(mesh, order=order - 1)).TnT()
            form = (ng.InnerProduct(ng.grad(u), ng.grad(v)) + ng.grad(p) * v + ng.grad(q) * u) * ng.dx
            form += is_fixed * u * v * ng.ds
            if kind == "stokes":
                form += -ng.IfPos(ng.x - 1 + 1e-9, 1, 0) * (p * v[0] + q * u[0]) * ng.ds
        else:
            u, v = space.TnT()
            form = (ng.InnerProduct(ng.Sym(ng.grad(u)), ng.Sym(ng.grad(v))) + ng.div(u) * ng.div(v)) * ng.dx
            if kind == "elasticity":
                form += is_fixed * u * v * ng.ds
    else:
        u, v = ng.H1(mesh, order=order).TnT()
        conductivity = ng.IfPos(ng.x - 1 / 3, 1, 1e6) if kind == "jump" else 1
        form = conductivity * ng.grad(u) * ng.grad(v) * ng.dx
        form += ((kind == "advection") * 60 * ng.grad(u)[0] - (kind == "helmholtz") * 40 * u) * v * ng.dx
        if kind != "neumann":
            form += is_fixed * conductivity * u * v * ng.ds
    assembled = ng.BilinearForm(form).Assemble()
    matrix = scipy.sparse.csr_array(tuple(np.array(array) for array in assembled.mat.CSR()))
    degrees, points = zip(*(describe_unknowns(mesh, field_order) for field_order in orders), strict=True)
    variables = np.repeat(np.arange(len(orders)), [len(field_degrees) for field_degrees in degrees])
    return matrix, UnknownLayout(np.concatenate(degrees), variables, np.concatenate(points))


def add_border(matrix, layout, rows, columns):
    count = len(rows)
    bordered = scipy.sparse.block_array([[matrix, columns.T], [rows, None]], format="csr")
    variables = np.r_[layout.variables, layout.variables.max() + 1 + np.arange(count)]
    points = np.pad(layout.points, ((0, count), (0, 0)))
    return bordered, UnknownLayout(np.pad(layout.degrees, (0, count)), variables, points)


def assert_solves(solver, matrix, layout, *, row_scales=1.0, column_scales=1.0, tolerance=1e-7):
    """Compare each variable of the solutions with that of dense LU. `solver` has `matrix` with the scales applied."""
    rhs = np.random.default_rng(1).normal(size=(matrix.shape[0], 2)).T * (layout.degrees <= 1)
    factors = scipy.linalg.lu_factor(matrix.toarray())
    solutions = solver.solve((rhs * row_scales).T).T * column_scales
    transposed_solution = solver.solve_transposed(rhs[0] * column_scales) * row_scales
    for actual, expected in (
        (solutions.T, scipy.linalg.lu_solve(factors, rhs.T)),
        (transposed_solution, scipy.linalg.lu_solve(factors, rhs[0], trans=1)),
    ):
        for variable in np.unique(layout.variables):
            unknowns = layout.variables == variable
            assert np.abs(actual - expected)[unknowns].max() < tolerance * np.abs(expected[unknowns]).max()


@pytest.fixture
def force_iteration(monkeypatch):
    monkeypatch.setattr(finite_element_solver, "_estimate_direct_cost", lambda *arguments: np.inf)


@pytest.mark.parametrize(
    ("problem", "expected_method"),
    [
        (("diffusion",), MultifrontalCholesky),
        (("diffusion", 2, 5, 6), MultifrontalCholesky),
        (("diffusion", 3, 8, 1), MultifrontalCholesky),
        (("jump",), MultifrontalCholesky),
        (("thin",), MultifrontalCholesky),
        (("elasticity", 3, 2), MultifrontalCholesky),
        (("advection",), MultifrontalLu),
        (("helmholtz",), MultifrontalLu),
        (("stokes", 2, 7), MultifrontalLu),
        (("stokes", 3, 2), MultifrontalLu),
    ],
)
def test_direct_methods_match_dense_lu_without_a_fallback(problem, expected_method):
    matrix, layout = assemble_problem(*problem)
    solver = factorise_matrix(-matrix, layout)
    assert_solves(solver, -matrix, layout)
    assert type(solver._method) is expected_method


@pytest.mark.usefixtures("force_iteration")
@pytest.mark.parametrize(
    "problem",
    [("diffusion",), ("jump",), ("advection",), ("helmholtz",), ("elasticity", 3, 2), ("stokes", 3, 2)],
)
def test_two_level_solver_matches_dense_lu_without_a_fallback(problem):
    matrix, layout = assemble_problem(*problem)
    solver = factorise_matrix(matrix, layout)
    assert_solves(solver, matrix, layout)
    assert solver.is_iterative


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from(["elasticity", "stokes", "one-way", "bordered"]),
    exponents=st.lists(st.integers(-12, 12), min_size=8, max_size=8),
    is_iterative=st.booleans(),
)
def test_solutions_do_not_depend_on_the_units_of_the_variables(kind, exponents, is_iterative):
    matrix, layout = assemble_problem(kind if kind in ("elasticity", "stokes") else "diffusion", 2, 6)
    if kind == "one-way":
        identity = scipy.sparse.eye_array(matrix.shape[0])
        matrix = scipy.sparse.block_array(
            [[matrix, identity, None], [None, matrix, 1e-3 * identity], [None, None, -matrix]], format="csr"
        )
        variables = np.repeat(np.arange(3), len(layout.degrees))
        layout = UnknownLayout(np.tile(layout.degrees, 3), variables, np.tile(layout.points, (3, 1)))
    elif kind == "bordered":
        matrix, layout = add_border(matrix, layout, *np.random.default_rng(0).normal(size=(2, 3, matrix.shape[0])))
    row_scales, column_scales = (10.0 ** np.reshape(exponents, (2, 4)))[:, layout.variables]
    scaled = (scipy.sparse.diags_array(row_scales) @ matrix @ scipy.sparse.diags_array(column_scales)).tocsr()
    with pytest.MonkeyPatch.context() as patch:
        if is_iterative:
            patch.setattr(finite_element_solver, "_estimate_direct_cost", lambda *arguments: np.inf)
        solver = factorise_matrix(scaled, layout)
    assert_solves(solver, matrix, layout, row_scales=row_scales, column_scales=column_scales)
    assert solver.is_iterative == is_iterative
    if kind == "elasticity" and not is_iterative:
        assert type(solver._method) is MultifrontalCholesky


@pytest.mark.usefixtures("force_iteration")
def test_a_tiny_field_is_solved_to_its_own_tolerance():
    matrix, layout = assemble_problem("diffusion")
    size = matrix.shape[0]
    pair = UnknownLayout(np.tile(layout.degrees, 2), np.repeat([0, 1], size), np.tile(layout.points, (2, 1)))
    advection, _ = assemble_problem("advection")
    solver = factorise_matrix(scipy.sparse.block_diag([matrix, advection], format="csr"), pair)
    expected = np.cos(np.arange(size))
    solution = solver.solve(np.r_[matrix @ expected, 1e-14 * (advection @ expected)])
    assert np.abs(1e14 * solution[size:] - expected).max() < 1e-5


@pytest.mark.parametrize("border_size", [1, 200])
def test_a_dense_border_makes_a_singular_core_regular(border_size):
    matrix, layout = assemble_problem("neumann")
    rows, columns = np.random.default_rng(0).uniform(size=(2, border_size, matrix.shape[0]))
    matrix, layout = add_border(matrix, layout, rows, columns)
    solver = factorise_matrix(matrix, layout)
    assert_solves(solver, matrix, layout, tolerance=1e-6)
    assert type(solver._method) is MultifrontalLu


@pytest.mark.parametrize("is_iterative", [False, True])
@pytest.mark.parametrize("problem", [("neumann",), ("floating-elasticity", 3, 2), ("enclosed-stokes", 2, 7)])
def test_a_singular_matrix_is_refused(problem, is_iterative, request):
    if is_iterative:
        request.getfixturevalue("force_iteration")
    with pytest.raises(SolveError, match="singular"):
        factorise_matrix(*assemble_problem(*problem))


def test_repeated_constraints_zero_rows_and_non_finite_entries_are_refused():
    matrix, layout = assemble_problem("diffusion", 2, 6)
    row, first_column, second_column = np.random.default_rng(0).uniform(size=(3, matrix.shape[0]))
    for second_row in (3 * row, 0 * row, np.nan * row):
        bordered = add_border(matrix, layout, np.array([row, second_row]), np.array([first_column, second_column]))
        with pytest.raises(SolveError, match="singular"):
            factorise_matrix(*bordered)
    with pytest.raises(SolveError, match="right-hand side"):
        factorise_matrix(matrix, layout).solve(np.inf * row)


@pytest.mark.usefixtures("force_iteration")
def test_a_stalled_iteration_falls_back_to_a_factorisation():
    matrix, layout = assemble_problem("thin")
    solver = factorise_matrix(matrix, layout)
    assert solver.is_iterative
    assert_solves(solver, matrix, layout)
    assert not solver.is_iterative


def test_inaccurate_factors_fall_back_to_pivoted_lu(monkeypatch):
    monkeypatch.setattr(MultifrontalLu, "solve", lambda self, rhs, trans="N": 1e-3 * rhs)
    matrix, layout = assemble_problem("advection")
    assert_solves(factorise_matrix(matrix, layout), matrix, layout)


def test_delayed_pivots_give_the_same_solution(monkeypatch):
    matrix, layout = assemble_problem("stokes", 2, 7)
    panel_count = len(factorise_matrix(matrix, layout)._method._panels)
    monkeypatch.setattr(multifrontal, "_MAX_MULTIPLIER", 0.8)
    solver = factorise_matrix(matrix, layout)
    assert_solves(solver, matrix, layout)
    assert len(solver._method._panels) < panel_count


def test_solutions_are_bit_identical_with_a_cached_analysis_and_after_pickling():
    matrix, layout = assemble_problem("diffusion")
    rhs = np.cos(np.arange(matrix.shape[0]))
    first = factorise_matrix(matrix, pickle.loads(pickle.dumps(layout)))
    factorise_matrix(2 * matrix, layout)
    tree = direct_methods._trees[layout]
    second = pickle.loads(pickle.dumps(factorise_matrix(matrix, layout)))
    assert direct_methods._trees[layout] is tree
    assert np.array_equal(first.solve(rhs), second.solve(rhs))
    assert not first.solve(np.zeros((len(rhs), 2))).any()
    assert first.solve(np.zeros((len(rhs), 0))).shape == (len(rhs), 0)


@pytest.mark.parametrize("is_iterative", [False, True])
def test_unknowns_that_are_coupled_to_no_vertex_are_solved(is_iterative, request):
    if is_iterative:
        request.getfixturevalue("force_iteration")
    matrix, layout = assemble_problem("diffusion")
    diagonal = scipy.sparse.diags_array(matrix.diagonal(), format="csr")
    assert_solves(factorise_matrix(diagonal, layout), diagonal, layout)


def test_separators_are_surfaces_and_patches_are_the_cells_around_a_vertex():
    matrix, layout = assemble_problem("diffusion")
    # A plane of 3 × 3 squares has 10 × 10 unknowns at order 3.
    assert np.diff(dissect_matrix(matrix, layout).block_starts)[-1] <= 100
    # An interior vertex has 14 edges with 2 unknowns each, and 36 faces with one.
    central_vertex = 5**3 // 2
    assert find_vertex_patches(*assemble_problem("diffusion", 3, 4))[[central_vertex]].nnz == 65


def test_factors_that_do_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "_MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 1e4)
    with pytest.raises(SolveError, match=r"1,000 unknowns would need about .* GB"):
        factorise_matrix(*assemble_problem("diffusion"))


def test_a_long_factorisation_reports_its_size_and_progress(monkeypatch):
    monkeypatch.setattr(solver_progress, "_MIN_REPORTED_UNKNOWNS", 1000)
    messages = []
    with solver_progress.forward_solver_progress(messages.append):
        factorise_matrix(*assemble_problem("diffusion"))
    assert messages[:2] == ["Ordering 1,000 unknowns: 0%", "Factorising 1,000 unknowns: 0%"]
    assert len(set(messages)) == len(messages) > 3
