"""The solids of a STEP file, with their names and those of their faces."""

import importlib.util
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from probpde.errors import InputError, truncate_text
from probpde.io.inputs.cad_meshing import generate_cad_mesh
from probpde.io.inputs.step_entities import NO_SOLID_MESSAGE, StepEntities
from probpde.model.geometry.meshed_shapes import CadModel, Face, MeshedShape, Solid
from probpde.parallel.isolation import NativeCrashError, call_isolated

# Solids overlap if gluing them changes their volume by this fraction. It is integrated to a few digits only.
_MAX_OVERLAP = 1e-4
# What CAD programs write for an item that has no name.
_PLACEHOLDER_PREFIXES = ("Open CASCADE STEP translator", "=>[")
_PLACEHOLDER_NAMES = ("", "NONE", "None", "SOLID", "COMPOUND")
# A script that builds many problems on one part meshes it once.
_CACHED_FILE_COUNT = 4
_UNREADABLE_MESSAGE = "its geometry cannot be read ({}); export it again"

type _Groups = list[tuple[str, list[int]]]
"""Labels, each with the indices of its solids or faces in the order of the file."""


@lru_cache(maxsize=_CACHED_FILE_COUNT)
def read_step(text: str) -> MeshedShape:
    """Return the union of the solids in the `text` of a STEP file, with lengths in the unit of the file."""
    entities = StepEntities(text)
    unit, unit_length = entities.find_length_unit()
    if importlib.util.find_spec("netgen") is None:
        raise InputError("a STEP file needs NGSolve, which is not installed; export a Gmsh or STL mesh")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "shape.step")
        path.write_bytes(entities.encode_with_product_names())
        try:
            return call_isolated(partial(_convert_file, path, unit, unit_length))
        except NativeCrashError as error:
            raise InputError(_UNREADABLE_MESSAGE.format(error)) from None


def _convert_file(path: Path, unit: str, unit_length: float) -> MeshedShape:
    from netgen import occ

    try:
        return _convert_geometry(occ, occ.OCCGeometry(str(path)), unit, unit_length)
    except InputError:
        raise
    except Exception as error:  # Netgen and OpenCASCADE raise several types without a common base.
        raise InputError(_UNREADABLE_MESSAGE.format(truncate_text(str(error), 100))) from None


def _convert_geometry(occ: Any, geometry: Any, unit: str, unit_length: float) -> MeshedShape:
    solids = list(geometry.shape.solids)
    if not solids:
        raise InputError(NO_SOLID_MESSAGE)
    solid_groups, face_groups = _read_names(geometry, solids)
    geometry = occ.OCCGeometry(_glue_solids(occ, solids))
    cad_model = CadModel(pickle.dumps(geometry), unit, unit_length)
    mesh, cell_solids, facet_faces = generate_cad_mesh(geometry, unit_length)
    regions: list[Solid | Face] = [Solid(label, mesh, np.isin(cell_solids, indices)) for label, indices in solid_groups]
    faces = (Face(label, mesh.boundary, np.isin(facet_faces, indices)) for label, indices in face_groups)
    regions += [face for face in faces if face.is_member.any()]
    return MeshedShape(mesh, tuple(regions), cad_model)


def _read_names(geometry: Any, solids: Sequence[Any]) -> tuple[_Groups, _Groups]:
    """Return the groups of solids and of faces, and then rename each solid and face to its index."""
    # Netgen attaches names to a part before it is positioned in an assembly.
    parts = [solid.Located(geometry.shape.location) for solid in solids]
    solid_names = [[part.name] for part in parts]
    for name, instance_solids in _iterate_instances(geometry.GetAssemblyTree(), depth=0):
        for solid in instance_solids:
            if solid in solids:
                solid_names[solids.index(solid)].append(name)
    face_names = [[face.name] for part in parts for face in part.faces]
    for items in (solids, [face for solid in solids for face in solid.faces]):
        for index, item in enumerate(items):
            item.name = str(index)

    solid_groups = _group_by_name(solid_names)
    # Solids that share a name, such as the instances of a bolt, can be told apart by their numbers.
    unique_indices = {indices[0] for _, indices in solid_groups if len(indices) == 1}
    solid_groups += [(f"solid{index + 1}", [index]) for index in range(len(solids)) if index not in unique_indices]
    face_groups = _group_by_name(face_names)
    named_indices = {index for _, indices in face_groups for index in indices}
    face_groups += [(f"face{index + 1}", [index]) for index in range(len(face_names)) if index not in named_indices]
    return solid_groups, face_groups


def _iterate_instances(node: Any, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the solids of each part and sub-assembly below `node`, and then of `node` itself."""
    solids = [] if node.shape is None else list(node.shape.solids)
    for child in node.children:
        for name, child_solids in _iterate_instances(child, depth + 1):
            solids += child_solids
            yield name, child_solids
    # The root has no name, and an assembly just below it is the whole shape.
    yield node.name if depth > 1 or not node.is_assembly else "", list(dict.fromkeys(solids))


def _group_by_name(names_by_item: Sequence[Sequence[str | None]]) -> _Groups:
    groups = defaultdict[str, list[int]](list)
    for index, names in enumerate(names_by_item):
        for name in dict.fromkeys((name or "").strip() for name in names):
            if name not in _PLACEHOLDER_NAMES and not name.startswith(_PLACEHOLDER_PREFIXES):
                groups[name].append(index)
    return list(groups.items())


def _glue_solids(occ: Any, solids: Sequence[Any]) -> Any:
    """Return the solids with the faces at which they touch merged."""
    if len(solids) == 1:
        return solids[0]
    glued = occ.Glue(solids)
    volume_ratio = sum(solid.mass for solid in glued.solids) / sum(solid.mass for solid in solids)
    if abs(volume_ratio - 1) > _MAX_OVERLAP or len(glued.solids) != len(solids):
        raise InputError("its solids overlap, so the material there is ambiguous; subtract one from the other")
    return glued
