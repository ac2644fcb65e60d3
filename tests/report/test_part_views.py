"""The figures of 3-D parts: what is visible, and which value each pixel shows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probpde.model.geometry.domain import Domain
from probpde.report.display_mesh import DisplayMesh
from probpde.report.part_views import IMAGE_SHAPE, PartViews
from probpde.report.rasteriser import rasterise_triangles


def build_box_views(sensor_points, upper=(3, 2, 1), is_logarithmic=False):
    lower = np.array([0.01 * is_logarithmic, 0, 0])
    box = Domain(("x", "y", "z"), lower, np.array(upper, dtype=float), (is_logarithmic, False, False), (False,) * 3)
    return PartViews(DisplayMesh(box, None), np.reshape(sensor_points, (-1, 3)))


def read_pixels(view, node_values, positions):
    image = np.full(IMAGE_SHAPE, np.nan)
    image.flat[view.pixels] = view.interpolate_values(node_values)
    columns, rows = np.rint(positions).astype(int).T
    return image[rows, columns]


@settings(max_examples=20)
@given(st.integers(0, 10_000))
def test_raster_holds_the_nearest_triangle_at_each_pixel(seed):
    triangles = np.random.default_rng(seed).uniform([-5, -5, 0], [35, 25, 1000], (6, 3, 3))
    raster = rasterise_triangles(triangles, (20, 30))
    rows, columns = np.indices((20, 30)).reshape(2, -1)
    matrices = np.concatenate([triangles[..., :2], np.ones((6, 3, 1))], axis=2).mT
    weights = np.linalg.solve(matrices, np.array([columns, rows, np.ones(600)]))
    depths = np.where(weights.min(axis=1) >= 0, np.einsum("tkp,tk->tp", weights, triangles[..., 2]), -np.inf)
    edge_distances = np.abs(weights) / np.linalg.norm(np.linalg.inv(matrices)[..., :2], axis=2)[..., None]
    is_clear_of_edges = edge_distances.min(axis=(0, 1)) > 0.31
    assert raster.depths.ravel()[is_clear_of_edges] == pytest.approx(depths.max(axis=0)[is_clear_of_edges])


def test_surface_view_turns_to_the_sensors_and_marks_the_hidden_ones():
    on_far_faces = [[0, 0.5, 0.5], [0, 1.5, 0.3], [1.5, 2, 0.5]]
    sensors = np.array([*on_far_faces, [1.5, 1, 0.5], [3, 1, 0.5]])
    view = build_box_views(sensors).build_surface_view()
    assert view.is_sensor_visible.tolist() == [True, True, True, False, False]
    for axis in range(3):
        assert read_pixels(view, view.nodes[:, axis], view.sensors[:3]) == pytest.approx(sensors[:3, axis], abs=0.02)
    lengths = np.linalg.norm(view.lines[:, 1] - view.lines[:, 0], axis=1)
    assert lengths[view.is_line_visible].sum() / lengths.sum() == pytest.approx(9 / 12, abs=0.02)


def test_long_coordinates_are_written_along_their_rulers():
    view = build_box_views([[0, 1e6, 0.5]], upper=(12_000, 2e6, 1)).build_surface_view()
    texts = [[label.text for label in ruler.labels] for ruler in view.rulers]
    assert texts == [["0 ≤ x ≤ 12000"], ["2000000 ≥ y ≥ 0"], ["0", "z", "1"]]


def test_slices_contain_the_sensors_that_share_a_plane():
    sensors = np.array([[0.1, 20, 0.3], [10, 70, 0.3], [1, 45, 0.9]])
    view = build_box_views(sensors, upper=(100, 100, 1), is_logarithmic=True).build_slice_view()
    assert [title.text for title in view.titles] == ["z = 0.3", "y = 50", "x = 1"]
    assert view.is_sensor_visible.reshape(3, 3).tolist() == [[True, True, False], [False] * 3, [False, False, True]]
    assert read_pixels(view, np.log(view.nodes[:, 0]), view.sensors[:3]) == pytest.approx(
        np.log(sensors[:, 0]), abs=0.05
    )
    assert [label.text for label in view.rulers[1].labels] == ["0.01", "x", "100"]
