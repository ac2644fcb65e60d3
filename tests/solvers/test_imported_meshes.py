"""The Galerkin engine on Gmsh meshes and STEP solids."""

import shutil

import meshio
import numpy as np
import pytest
from helpers import assert_error_within_sd
from shape_files import (
    BORE_RADIUS,
    LENGTH,
    STEEL_RADIUS,
    build_pipe_problem,
    compute_pipe_temperature,
    draw_pipe_points,
    import_occ,
    write_pipe,
)

import probpde
from probpde.io.inputs import examples
from probpde.solvers.galerkin.meshing.generation import generate_mesh
from probpde.solvers.galerkin.meshing.imported import compute_centres
from probpde.solvers.galerkin.meshing.quality import compute_volumes

import_occ()
GALERKIN = {"engine": "galerkin"}


@pytest.mark.parametrize(("name", "dimension"), [("triangle6", 2), ("step", 3)])
def test_insulated_pipe_matches_closed_form(tmp_path, name, dimension):
    problem = build_pipe_problem(write_pipe(name, tmp_path), dimension, solver=GALERKIN | {"tolerance": 3e-3})
    points = draw_pipe_points(dimension, np.linspace(BORE_RADIUS + 1e-3, 0.999, 200))
    exact = compute_pipe_temperature(points)
    assert_error_within_sd(probpde.solve(problem), points, exact, tolerance=3e-3, reference_error=1e-3)


@pytest.mark.parametrize(
    ("name", "dimension", "tolerance"),
    [("triangle3", 2, 2e-2), ("quad9", 3, 1e-3), ("quad8", 2, 1e-3), ("tetra4", 3, 3e-2), ("step", 3, 1e-4)],
)
def test_mesh_follows_the_box_and_further_interfaces_and_condition_edges(tmp_path, name, dimension, tolerance):
    problem = build_pipe_problem(
        write_pipe(name, tmp_path),
        domain=dict(list({"x": [0, 1], "y": [-1, 1], "z": [0, LENGTH]}.items())[:dimension]),
        define={"k": "where(steel and y > x, 20, 1)"},
        conditions={"bore and y > 0.1": "T = 1", "skin": "T = 0", "boundary": "dn(T) = 0"},
    )
    system = problem._inverse_problem.systems[0]
    meshed = generate_mesh(system, {}, np.ones(dimension))
    length = LENGTH if dimension == 3 else 1
    volumes = compute_volumes(meshed.mesh) / length
    assert volumes.sum() == pytest.approx(np.pi / 2 * (1 - BORE_RADIUS**2), rel=tolerance)
    sector_area = np.pi / 8 * (STEEL_RADIUS**2 - BORE_RADIUS**2)
    centres = compute_centres(meshed.mesh)
    is_conductor = (np.hypot(*centres.T[:2]) < STEEL_RADIUS) & (centres[:, 1] > centres[:, 0])
    assert volumes[is_conductor].sum() == pytest.approx(sector_area, rel=tolerance)


def test_fine_plane_mesh_is_replaced_by_a_coarse_one_that_follows_its_groups(tmp_path):
    indices = np.arange(41 * 41).reshape(41, 41)
    points = np.array([(i / 40, j / 40, 0) for i, j in np.ndindex(indices.shape)])
    quads = np.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], axis=-1).reshape(-1, 4)
    lines = np.column_stack([indices[0, :-1], indices[0, 1:]])
    tags = [np.where(np.arange(1600) < 12 * 40, 1, 2), np.where(np.arange(40) < 7, 3, 4)]
    mesh = meshio.Mesh(
        points, [("quad", quads), ("line", lines)], cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags}
    )
    mesh.write(tmp_path / "wall.msh", "gmsh22")
    problem = probpde.Problem(
        fields=["T"],
        equations=["div(where(solid1, 2, 1)*grad(T)) = 0"],
        domain={"x": [0, 1], "y": [0, 1]},
        outline={"file": str(tmp_path / "wall.msh")},
        conditions={"x = 1": "T = 0", "boundary": "dn(T) = where(face3, 1, 0)"},
        solver=GALERKIN | {"tolerance": 0.01},
    )
    assert len(generate_mesh(problem._inverse_problem.systems[0], {}, np.ones(2)).mesh) < 100
    # The mean over y is linear in each layer, and carries the flux 2 · 7/40.
    y = (np.arange(50) + 0.5) / 50
    temperatures = probpde.solve(problem).mean(np.column_stack([np.full(50, 0.2), y]))
    assert temperatures.mean() == pytest.approx(2 * 7 / 40 * (0.7 + 0.1 / 2), rel=1e-3)


def test_mesh_that_would_miss_a_small_face_is_rejected(tmp_path):
    # The surface of a cube, whose first side is a fan around a tiny triangle in the group 2.
    points = [*np.ndindex(2, 2, 2), (0, 0.31, 0.43), (0, 0.32, 0.43), (0, 0.31, 0.44)]
    fan = [(8, 9, 10), (0, 2, 9), (0, 9, 8), (2, 3, 9), (3, 10, 9), (3, 1, 10), (1, 8, 10), (1, 0, 8)]
    sides = [(4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]
    triangles = fan + [triangle for a, b, c, d in sides for triangle in ((a, b, c), (a, c, d))]
    tags = {key: [[2] + [1] * 17] for key in ("gmsh:physical", "gmsh:geometrical")}
    mesh = meshio.Mesh(np.array(points), [("triangle", triangles)], cell_data=tags)
    mesh.write(tmp_path / "cube.msh", "gmsh22")
    problem = probpde.Problem(
        fields=["T"],
        equations=["laplace(T) = 0"],
        domain={name: [0, 1] for name in "xyz"},
        outline={"file": str(tmp_path / "cube.msh")},
        conditions={"face2": "T = 1", "boundary": "dn(T) = -T"},
    )
    with pytest.raises(probpde.SolveError, match="misses a named face"):
        generate_mesh(problem._inverse_problem.systems[0], {}, np.ones(3))


def test_heat_sink_example_matches_its_ngsolve_model(tmp_path):
    path = examples.copy_example("heatsink", tmp_path)
    path.write_text(path.read_text() + "[solver]\ntolerance = 0.1\n")
    solution = probpde.solve(probpde.load(path), {"h": 60, "k_fins": 170})
    # The noise-free values of tools/make_example_data.py.
    assert solution.mean([[0, 0, -1], [0, 0, 24], [19, -15, 24]]) == pytest.approx([67.923, 62.771, 60.579], abs=0.1)


def test_archive_reopens_without_its_shape_file(tmp_path):
    (tmp_path / "inputs").mkdir()
    path = write_pipe("quad9", tmp_path / "inputs")
    (tmp_path / "inputs.zip").write_bytes(build_pipe_problem(path)._inputs.encode_archive())
    shutil.rmtree(path.parent)
    assert "bore: face, length 2.513" in repr(probpde.load(tmp_path / "inputs.zip"))
