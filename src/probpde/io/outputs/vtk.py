"""Fields on a mesh or on a grid, for ParaView."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probpde.errors import InputError
from probpde.io.outputs.directory import explain_write_errors
from probpde.io.outputs.lagrange_cells import LAGRANGE_CELL_TYPES, build_lagrange_cells
from probpde.io.outputs.provenance import Origin
from probpde.model.formulas.expressions import TIME
from probpde.model.geometry.cells import build_tensor_points
from probpde.model.geometry.domain import Domain
from probpde.numerics.arrays import Floats, Indices
from probpde.numerics.cell_mesh import CellMesh


class _GridType(NamedTuple):
    nodes_per_axis: int
    cell_type: str
    corner_offsets: Sequence[tuple[int, ...]]
    """In VTK's order."""


_SQUARE_CORNERS = [(0, 0), (1, 0), (1, 1), (0, 1)]
_GRID_TYPE_BY_DIMENSION = {
    1: _GridType(401, "line", [(0,), (1,)]),
    2: _GridType(121, "quad", _SQUARE_CORNERS),
    3: _GridType(31, "hexahedron", [(*corner, layer) for layer in (0, 1) for corner in _SQUARE_CORNERS]),
}
_TIME_COUNT = 21
# The signature is within the first three lines of each file format.
_HEADER_BYTES = 1000


def write_vtk(
    path: Path,
    origin: Origin,
    domain: Domain,
    evaluate_arrays: Callable[[Floats], Mapping[str, Floats]],
    mesh: CellMesh | None = None,
) -> Path:
    """Write arrays on `mesh`, or else on the cells of a regular grid that lie wholly in the domain.

    A domain with time gets a file for each of `_TIME_COUNT` times, and a `.series` file that lists them.

    Args:
        path: A path that ends in `.vtu` or `.vtk`.
        origin: Only files that were written for the same origin are replaced.
        domain: It has up to three spatial coordinates.
        evaluate_arrays: Maps points of shape (n, domain.dimension) to named arrays of shape (n,).
        mesh: It is written as Lagrange cells of its order, with the cell array `material`.

    Returns:
        The file to open.
    """
    import meshio

    space = domain.space
    if path.suffix not in (".vtu", ".vtk") or space.dimension not in _GRID_TYPE_BY_DIMENSION:
        raise InputError(f"{path}: VTK takes a name that ends in .vtu or .vtk, and up to three spatial coordinates")
    if mesh:
        cell_type = LAGRANGE_CELL_TYPES[space.dimension]
        nodes, cells = build_lagrange_cells(mesh)
        # A node on a face of the box may have been rounded to just outside.
        nodes = nodes.clip(space.lower, space.upper)
        cell_arrays = {"material": [mesh.materials]}
    else:
        grid_type = _GRID_TYPE_BY_DIMENSION[space.dimension]
        cell_type = grid_type.cell_type
        nodes, cells = _build_grid_cells(space, grid_type)
        cell_arrays = {}

    points_by_path = {}
    series = []
    if space is domain:
        points_by_path[path] = nodes
    else:
        time_axis = domain.coordinates.index(TIME)
        for index, time in enumerate(domain.build_grid_coordinates(_TIME_COUNT)[time_axis].tolist()):
            step_path = path.with_stem(f"{path.stem}-{index:02}")
            points_by_path[step_path] = np.insert(nodes, time_axis, time, axis=1)
            series.append({"name": step_path.name, "time": time})
    series_path = path.with_name(path.name + ".series")
    output_paths = [*points_by_path, series_path] if series else [path]
    signature = _compute_signature(origin, path.parent)
    with explain_write_errors(path.parent):
        for output_path in output_paths:
            _validate_output_path(output_path, origin, signature)
        path.parent.mkdir(parents=True, exist_ok=True)
        # No file is replaced until all are written.
        with tempfile.TemporaryDirectory(prefix=".probpde-", dir=path.parent) as name:
            staging_directory = Path(name)
            vertices = np.pad(nodes, ((0, 0), (0, 3 - space.dimension)))
            for output_path, points in points_by_path.items():
                staged_path = staging_directory / output_path.name
                arrays = dict(evaluate_arrays(points))
                meshio.write_points_cells(staged_path, vertices, [(cell_type, cells)], arrays, dict(cell_arrays))
                # Both formats open with a line of free text that credits meshio.
                signed_content = staged_path.read_bytes().replace(b"meshio", f"{signature} with meshio".encode(), 1)
                staged_path.write_bytes(signed_content)
            if series:
                series_text = json.dumps(
                    {"creator": signature, "file-series-version": "1.0", "files": series}, indent=1
                )
                (staging_directory / series_path.name).write_text(series_text, encoding="utf-8")
            for output_path in output_paths:
                (staging_directory / output_path.name).replace(output_path)
    return output_paths[-1]


def _build_grid_cells(space: Domain, grid_type: _GridType) -> tuple[Floats, Indices]:
    """Return the nodes, of shape (nodes, dimension), and the cells inside `space`, of shape (cells, corners)."""
    count = grid_type.nodes_per_axis
    nodes = build_tensor_points(space.build_grid_coordinates(count))
    node_indices = np.arange(count**space.dimension).reshape([count] * space.dimension)
    corner_columns = []
    for offsets in grid_type.corner_offsets:
        window = tuple(slice(offset, offset + count - 1) for offset in offsets)
        corner_columns.append(node_indices[window].ravel())
    cells = np.column_stack(corner_columns)
    is_inside = space.contains(nodes)[cells].all(axis=1)
    cells = cells[is_inside]
    used_indices, renumbered_cells = np.unique(cells, return_inverse=True)
    return nodes[used_indices], renumbered_cells.reshape(cells.shape)


def _compute_signature(origin: Origin, output_directory: Path) -> str:
    """Return a digest of the origin, since the header of a `.vtk` file is limited to 256 characters."""
    record = origin.to_record(output_directory)
    identity = [record["command"], record["problem_file"] or record["title"]]
    return f"probpde {hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"


def _validate_output_path(path: Path, origin: Origin, signature: str) -> None:
    origin.reject_input(path, "choose another name")
    if not os.path.lexists(path):
        return
    if path.is_file():
        with path.open("rb") as file:
            if signature.encode() in file.read(_HEADER_BYTES):
                return
    raise InputError(
        f"{path} exists and was not written by `{origin.command}` on this problem; delete it, or choose another name"
    )
