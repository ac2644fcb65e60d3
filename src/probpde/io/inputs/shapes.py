"""The shape in a GeoJSON, WKT, STEP or mesh file."""

import io
import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np

from probpde.errors import InputError, prefix_errors, truncate_text
from probpde.io.inputs.cell_splitting import FACES_BY_CELL_TYPE, get_family
from probpde.io.inputs.gmsh import convert_gmsh_mesh
from probpde.io.inputs.gmsh_groups import GmshGroups, is_gmsh_file
from probpde.io.inputs.step import read_step
from probpde.io.text import read_bytes, read_text
from probpde.model.geometry.polyhedra import Polyhedron, cancel_duplicate_faces, merge_coincident_vertices
from probpde.model.geometry.shapes import AbstractShape, Polygons, validate_polygon
from probpde.numerics.arrays import Floats, Indices

# The nodes in order around a cell. Mid-edge nodes are kept, because they follow a curved boundary.
_RINGS_BY_CELL_TYPE = {
    "triangle": [[0, 1, 2]],
    "triangle6": [[0, 3, 1, 4, 2, 5]],
    "quad": [[0, 1, 2, 3]],
    "quad8": [[0, 4, 1, 5, 2, 6, 3, 7]],
    "quad9": [[0, 4, 1, 5, 2, 6, 3, 7]],
}
# meshio 5.3 never returns from a file of these formats that is truncated before this pattern.
_HEADER_END_BY_SUFFIX = {".ply": rb"end_header", ".off": rb"\n[ \t]*\d"}
_HINT_BY_UNSUPPORTED_SUFFIXES = {
    (".shp", ".gpkg", ".kml", ".kmz", ".gml"): "export the layer as GeoJSON, in the coordinates of [domain]",
    (".dxf", ".dwg"): "export the drawing as GeoJSON or WKT polygons",
    (".iges", ".igs", ".sldprt", ".x_t", ".brep"): "export the solid as STEP",
    (".csv", ".tsv", ".xlsx"): "list the corners in the problem file, as in polygon = [[0, 0], [1, 0], [0, 1]]",
}
# Areas and volumes must not overflow.
_MAX_COORDINATE = 1e50
# A surface mesh is planar if its extent in z is at most this fraction of its largest extent.
_MAX_PLANAR_THICKNESS = 1e-9


def read_shape(path: Path) -> AbstractShape:
    """Return the union of the polygons or cells in a file, or the solid inside its closed surface."""
    suffix = path.suffix.lower()
    if suffix in (".geojson", ".json", ".wkt", ".txt"):
        text = read_text(path)
        with prefix_errors(path.name):
            language = "GeoJSON" if suffix.endswith("json") else "WKT"
            return _merge_polygons(_parse_geometries(text, language))
    if suffix in (".step", ".stp"):
        text = read_text(path)
        with prefix_errors(path.name):
            return read_step(text)
    content = read_bytes(path)
    with prefix_errors(path.name):
        for suffixes, hint in _HINT_BY_UNSUPPORTED_SUFFIXES.items():
            if suffix in suffixes:
                raise InputError(f"shapes are not read from files with the suffix {suffix}; {hint}")
        if suffix in _HEADER_END_BY_SUFFIX and not re.search(_HEADER_END_BY_SUFFIX[suffix], content):
            raise InputError("the file ends within its header; export or copy it again")
        if suffix == ".msh" and is_gmsh_file(content):
            return _read_gmsh_file(content)
        mesh = _read_mesh(path)
        return _build_faceted_shape(mesh, _validate_mesh(mesh))


def _read_gmsh_file(content: bytes) -> AbstractShape:
    groups = GmshGroups(content)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "shape.msh")
        path.write_bytes(groups.mesh_content)
        mesh = _read_mesh(path, "gmsh")
    points = _validate_mesh(mesh)
    return convert_gmsh_mesh(mesh, groups, points, lambda: _build_faceted_shape(_drop_repeated_cells(mesh), points))


def _drop_repeated_cells(mesh: Any) -> Any:
    """Format 2.2 repeats an element for each group that it is in, and the faces of the copies would cancel."""
    return type(mesh)(mesh.points, {name: np.unique(nodes, axis=0) for name, nodes in mesh.cells_dict.items()})


def _parse_geometries(text: str, language: str) -> list[Any]:
    import shapely

    try:
        # Coordinates that are not finite get their own message later.
        with np.errstate(invalid="ignore", over="ignore"):
            if language == "GeoJSON":
                return _flatten_collections(list(_iterate_geojson(json.loads(text))))
            # A GIS writes one shape on each line, and a database puts its map projection first.
            text = re.sub(r"(?i)SRID=\d+;", "", text)
            shapes = re.split(r"(?<=\))[ \t]*\n\s*(?=[A-Za-z])", text)
            return _flatten_collections(list(shapely.from_wkt(np.array(shapes, dtype=object))))
    except NotImplementedError:
        raise InputError("curves are not supported; export the shape with its arcs as straight segments") from None
    except (shapely.errors.ShapelyError, ValueError, TypeError, LookupError, RecursionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else truncate_text(str(error).strip(), 100)
        hint = f"export the polygons again as {language}"
        if "closed" in cause:
            hint = "repeat the first point of each ring at its end"
        elif language == "WKT":
            hint = "it should read like POLYGON ((0 0, 1.5 0, 0 1, 0 0))"
        raise InputError(f"this is not valid {language} ({cause}); {hint}") from None


def _iterate_geojson(node: Any) -> Iterator[Any]:
    import shapely

    if node["type"] == "FeatureCollection":
        for feature in node["features"]:
            yield from _iterate_geojson(feature)
    elif node["type"] != "Feature":
        yield shapely.from_geojson(json.dumps(node))
    elif node["geometry"] is not None:
        yield from _iterate_geojson(node["geometry"])


def _flatten_collections(geometries: list[Any]) -> list[Any]:
    """Replace collections by their parts. Shapely raises NotImplementedError for a part that is a curve."""
    import shapely

    parts = np.array(geometries, dtype=object)
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    return list(parts)


def _merge_polygons(parts: list[Any]) -> Polygons:
    import shapely

    polygons = [part for part in parts if part.geom_type == "Polygon" and not part.is_empty]
    if not polygons:
        raise InputError("there is no polygon in it; lines and points enclose nothing, so save the shape as a polygon")
    _validate_magnitude(shapely.get_coordinates(polygons))
    for polygon in polygons:
        validate_polygon(polygon)
    return Polygons(shapely.union_all(shapely.force_2d(polygons)))


def _validate_magnitude(points: Floats) -> None:
    if (np.abs(points) > _MAX_COORDINATE).any():
        raise InputError(f"it has coordinates beyond {_MAX_COORDINATE:g}; export it again")


def _read_mesh(path: Path, file_format: str | None = None) -> Any:
    import meshio

    try:
        # On a corrupt file meshio prints and exits, or raises whatever its parser ran into.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return meshio.read(path, file_format)
    except (Exception, SystemExit) as error:
        cause = f" ({truncate_text(str(error), 100)})" if isinstance(error, Exception) and str(error) else ""
        raise InputError(
            f"this cannot be read as a mesh{cause}; check that the file is complete and its suffix names its format, "
            "such as .msh, .vtu, .stl, .geojson or .wkt"
        ) from None


def _get_cell_blocks(mesh: Any) -> list[Any]:
    """Return the blocks of the highest dimension. The others only mark parts of the boundary."""
    blocks = [block for block in mesh.cells if len(block)]
    dimension = max((block.dim for block in blocks), default=0)
    if dimension < 2:
        raise InputError("the mesh has no faces or volumes; lines and points enclose nothing, so export its cells too")
    return [block for block in blocks if block.dim == dimension]


def _validate_mesh(mesh: Any) -> Floats:
    """Return the coordinates of the nodes, without z if the mesh is planar."""
    blocks = _get_cell_blocks(mesh)
    points = np.asarray(mesh.points, dtype=float)
    if points.ndim != 2 or points.shape[1] < blocks[0].dim or not np.isfinite(points).all():
        raise InputError("the mesh has coordinates that are missing or not finite; export it again")
    points = points[:, :3]  # OBJ files may add a colour.
    _validate_magnitude(points)
    widths = np.ptp(points, axis=0)
    is_planar = blocks[0].dim == 2 and widths[2:].sum() <= _MAX_PLANAR_THICKNESS * widths.max()
    for block in blocks:
        if not (block.type in _RINGS_BY_CELL_TYPE if is_planar else get_family(block.type) in FACES_BY_CELL_TYPE):
            raise InputError(f"cells of the type '{block.type}' are not supported; export triangles or tetrahedra")
    if any(block.data.min() < 0 or block.data.max() >= len(points) for block in mesh.cells if len(block)):
        raise InputError("the mesh has cells that refer to points it does not hold; export it again")
    return points[:, :2] if is_planar else points


def _build_faceted_shape(mesh: Any, points: Floats) -> AbstractShape:
    is_planar = points.shape[1] == 2
    cells = []
    for block in _get_cell_blocks(mesh):
        patterns = _RINGS_BY_CELL_TYPE[block.type] if is_planar else FACES_BY_CELL_TYPE[get_family(block.type)]
        cells += [block.data[:, pattern].astype(int) for pattern in patterns]
    return _merge_planar_cells(points, cells) if is_planar else _build_polyhedron(points, cells)


def _merge_planar_cells(points: Floats, rings: list[Indices]) -> Polygons:
    import shapely

    cells = np.concatenate([shapely.polygons(points[ring]) for ring in rings])
    cells = cells[shapely.area(cells) > 0]
    if not len(cells):
        raise InputError("the cells of the mesh have zero area; a planar mesh must lie in the x-y plane")
    for invalid_cell in cells[~shapely.is_valid(cells)]:
        validate_polygon(invalid_cell)
    # The union of cells that meet edge to edge is far quicker, but fails or is invalid for any others.
    with suppress(shapely.errors.GEOSException):
        union = shapely.coverage_union_all(cells)
        if union.is_valid:
            return Polygons(union.simplify(0))
    return Polygons(shapely.union_all(cells).simplify(0))


def _build_polyhedron(points: Floats, faces: list[Indices]) -> Polyhedron:
    triangles = [block for block in faces if block.shape[1] == 3]
    quads = [block for block in faces if block.shape[1] == 4]
    if quads:
        # Shared quads must cancel before they are triangulated, because two cells may choose different diagonals.
        outer_quads = cancel_duplicate_faces(merge_coincident_vertices(points)[np.concatenate(quads)])
        triangles += [outer_quads[:, [0, 1, 2]], outer_quads[:, [0, 2, 3]]]
    return Polyhedron(points, np.concatenate(triangles))
