"""Coordinates in which a solution is smooth right up to a fold, where it varies as the square root of the distance."""

from dataclasses import dataclass, replace

import numpy as np

from probpde.numerics.arrays import Floats, Mask

_MAX_CURVE_DEGREE = 4
_MIN_CURVE_POINT_COUNT = 6
# The fraction of the training points that a fitted fold must classify correctly, as having a solution or none.
_MIN_CLASSIFICATION_ACCURACY = 0.97


@dataclass(frozen=True)
class Fold:
    """A point in a one-dimensional parameter space, or a polynomial curve in a two-dimensional one."""

    frame: Floats
    """Its rows are the normal, towards the side that has solutions, and then any tangent."""
    tangential_range: tuple[float, float]
    """Of the fold points that were fitted."""
    coefficients: Floats
    """Of the fold's normal coordinate, as a polynomial in the tangential one."""
    median_distance: float = 1.0
    """Of the training points that have a solution."""

    def transform_points(self, points: Floats) -> tuple[Floats, Mask]:
        """Return the new coordinates of `points`, of shape (points, dimension), and which are beyond the fold."""
        distances = self.compute_signed_distances(points)
        normal_coordinates = 2 * np.sqrt(self.median_distance * np.abs(distances))
        return np.column_stack([normal_coordinates, points @ self.frame[1:].T]), distances < 0

    def compute_signed_distances(self, points: Floats) -> Floats:
        tangential = points @ self.frame[-1]
        # Beyond the fitted range the curve is extrapolated linearly.
        clipped = np.clip(tangential, *self.tangential_range)
        slopes = np.polyval(np.polyder(self.coefficients), clipped)
        fold_coordinates = np.polyval(self.coefficients, clipped) + slopes * (tangential - clipped)
        return points @ self.frame[0] - fold_coordinates


def fit_fold(fold_points: Floats, training_points: Floats, has_no_solution: Mask) -> Fold | None:
    """Fit a fold, or return None if none separates the training points that have a solution from the rest.

    Args:
        fold_points: Where continuation met the fold, with shape (fold points, dimension). Those farther from the
            origin than every training point are ignored.
        training_points: Shape (points, dimension), with a dimension of 1 or 2.
        has_no_solution: Shape (points,).
    """
    radius = np.linalg.norm(training_points, axis=1).max()
    fold_points = fold_points[np.linalg.norm(fold_points, axis=1) <= radius]
    is_curve = training_points.shape[1] == 2
    if len(fold_points) < (_MIN_CURVE_POINT_COUNT if is_curve else 1):
        return None
    frame = np.linalg.svd(fold_points - fold_points.mean(axis=0))[2][::-1] if is_curve else np.ones((1, 1))
    tangential = fold_points @ frame[-1]
    for sign in (1, -1):
        normal = sign * fold_points @ frame[0]
        if is_curve:
            coefficients = np.polyfit(tangential, normal, min(_MAX_CURVE_DEGREE, len(fold_points) // 3))
        else:
            coefficients = np.median(normal, keepdims=True)
        oriented_frame = frame.copy()
        oriented_frame[0] *= sign
        fold = Fold(oriented_frame, (tangential.min(), tangential.max()), coefficients)
        distances = fold.compute_signed_distances(training_points)
        if np.mean((distances < 0) == has_no_solution) > _MIN_CLASSIFICATION_ACCURACY:
            return replace(fold, median_distance=float(np.median(np.abs(distances[~has_no_solution]))))
    return None
