import numpy as np

from probpde.numerics.bisection import bisect_segments


def test_bisection_brackets_each_threshold():
    thresholds = np.array([0.1, 0.5, 0.9])
    starts, ends = bisect_segments(lambda points: points < thresholds, np.zeros(3), np.ones(3), 20)
    assert np.all((starts < thresholds) & (thresholds <= ends))
    np.testing.assert_array_equal(ends - starts, 2.0**-20)


def test_bisection_finds_circle_in_two_dimensions_without_modifying_arguments():
    centres = np.zeros((2, 2))
    outer_points = np.array([[3.0, 4.0], [-2.0, 0.0]])
    starts, ends = bisect_segments(lambda points: np.linalg.norm(points, axis=1) < 1, centres, outer_points, 40)
    for endpoints in (starts, ends):
        np.testing.assert_allclose(endpoints, [[0.6, 0.8], [-1, 0]], atol=1e-11)
    assert not centres.any()
    np.testing.assert_array_equal(outer_points, [[3, 4], [-2, 0]])
