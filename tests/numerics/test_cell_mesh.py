"""Subdivision, facets and cuts of curved cells, against the volumes and areas of known solids."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde.numerics.cell_mesh import Patches, build_unit_cube_mesh

CUBE = build_unit_cube_mesh()


def map_to_quarter_tube(cell_indices, barycentric):
    """Map the cube to 1 ≤ r ≤ 2, 0 ≤ θ ≤ π/2, 0 ≤ z ≤ 1."""
    u, v, z = np.moveaxis(CUBE.map_points(cell_indices, barycentric), -1, 0)
    return np.stack([(1 + u) * np.cos(np.pi / 2 * v), (1 + u) * np.sin(np.pi / 2 * v), z], axis=-1)


TUBE = replace(CUBE, map_points=map_to_quarter_tube)


def compute_signed_volumes(tetrahedra):
    return np.linalg.det(tetrahedra.points[:, 1:] - tetrahedra.points[:, :1]) / 6


def compute_area(triangles):
    edges = triangles.points[:, 1:] - triangles.points[:, :1]
    return np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1).sum() / 2


def test_subdivision_follows_curved_cells_and_keeps_their_orientation():
    volumes = compute_signed_volumes(Patches.from_cells(TUBE).subdivide(np.inf, 4e-3))
    assert volumes.min() > 0
    assert volumes.sum() == pytest.approx(3 * np.pi / 4, rel=5e-3)


def test_unpaired_facets_enclose_the_volume_with_outward_normals():
    facets = Patches.from_cells(TUBE).facets
    boundary = facets[facets.find_twins() < 0]
    assert len(boundary) == 12
    assert np.linalg.det(boundary.subdivide(np.inf, 1e-3).points).sum() / 6 == pytest.approx(3 * np.pi / 4, rel=3e-3)


def test_neighbouring_cells_share_their_nodes():
    cells = Patches.from_cells(CUBE).subdivide(max_length=0.4, max_deviation=np.inf)
    nodes, indices = cells.merge_nodes()
    assert len(nodes) == 6**3
    assert nodes[indices] == pytest.approx(cells.points)


@settings(max_examples=20)
@given(st.floats(-0.2, 0.2), st.floats(-0.2, 0.2))
def test_cut_has_the_area_of_a_tilted_plane(x_slope, y_slope):
    cells = Patches.from_cells(CUBE).subdivide(1.0, np.inf)
    normal = np.array([x_slope, y_slope, 1])
    plane = cells.cut((cells.points @ normal - 0.5).round(10))
    assert plane.points @ normal == pytest.approx(0.5)
    assert compute_area(plane) == pytest.approx(np.linalg.norm(normal))
