"""The posterior of an unknown function."""

from pathlib import Path
from typing import Any

from probpde.api.problem import PathLike
from probpde.inference.function_draws import AbstractFunctionDraws
from probpde.io.inputs.problem_file import read_points
from probpde.io.outputs.provenance import Origin
from probpde.io.outputs.vtk import write_vtk
from probpde.numerics.arrays import Floats


class UnknownFunction:
    """The posterior of one `GaussianField`.

    `points` is an (n, d) array in the order of its `coordinates`, or a DataFrame with those as columns.
    """

    def __init__(self, draws: AbstractFunctionDraws, origin: Origin) -> None:
        self._origin = origin
        self._draws = draws
        self.coordinates = draws.prior.coordinates

    def mean(self, points: Any) -> Floats:
        mean, _ = self._draws.compute_moments(self._read_points(points))
        return mean

    def sd(self, points: Any) -> Floats:
        _, sd = self._draws.compute_moments(self._read_points(points))
        return sd

    def draws(self, points: Any) -> Floats:
        """Return an array of shape (draws, n). Row i belongs to draw i of the parameters and predictions."""
        return self._draws.evaluate_draws(self._read_points(points))

    def save_vtk(self, path: PathLike) -> Path:
        """Write the mean and sd for ParaView, to a path that ends in `.vtu`. Return the file to open."""

        def evaluate_arrays(points: Floats) -> dict[str, Floats]:
            mean, sd = self._draws.compute_moments(points)
            return {"mean": mean, "sd": sd}

        return write_vtk(Path(path), self._origin, self._draws.prior.box, evaluate_arrays)

    def _read_points(self, points: Any) -> Floats:
        return read_points(points, self._draws.prior.box)
