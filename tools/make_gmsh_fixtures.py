"""Write tests/data/gmsh-meshes.zip: meshes of an insulated pipe in each format and element type, and an assembly.

It needs `pip install gmsh`, which the tests do not.
"""

import re
import tempfile
import zipfile
from pathlib import Path

import gmsh

ARCHIVE = Path(__file__).parents[1] / "tests" / "data" / "gmsh-meshes.zip"
BORE_RADIUS, STEEL_RADIUS, SKIN_RADIUS = 0.4, 0.7, 1.0
LENGTH = 0.5
# By file name: the dimension, whether cells are recombined, the order, the format and further options.
MESHES = {
    "triangle3": (2, False, 1, 2.2, {}),
    "triangle6": (2, False, 2, 4.1, {"SaveAll": 1}),
    "quad8": (2, True, 2, 2.2, {"Binary": 1, "SecondOrderIncomplete": 1}),
    "quad9": (2, True, 2, 4.1, {"Binary": 1}),
    "tetra4": (3, False, 1, 4.1, {}),
    "tetra10": (3, False, 2, 4.1, {"Binary": 1, "SaveAll": 1}),
    "hexahedron8": (3, True, 1, 2.2, {}),
    "hexahedron20": (3, True, 2, 4.1, {"SecondOrderIncomplete": 1, "RecombinationAlgorithm": 2, "MeshSizeMax": 0.2}),
    "hexahedron27": (3, True, 2, 2.2, {"Binary": 1}),
}


def build_model(dimension, is_recombined):
    occ = gmsh.model.occ
    bore, steel, skin = ((2, occ.addDisk(0, 0, 0, r, r)) for r in (BORE_RADIUS, STEEL_RADIUS, SKIN_RADIUS))
    rings, _ = occ.fragment(occ.cut([skin], [bore], removeTool=False)[0], occ.cut([steel], [bore])[0])
    if dimension == 3:
        occ.extrude(rings, 0, 0, LENGTH, *([[1], [], True] if is_recombined else []))
    occ.synchronize()

    def add_group(group_dimension, radii, name, tag=-1):
        boxes = {entity[1]: gmsh.model.getBoundingBox(*entity) for entity in gmsh.model.getEntities(group_dimension)}
        is_planar = dimension == 2
        tags = [tag for tag, box in boxes.items() if round(box[3], 2) in radii and (is_planar or box[5] - box[2] > 0.1)]
        gmsh.model.addPhysicalGroup(group_dimension, tags, tag, name)

    add_group(dimension, [STEEL_RADIUS], "steel")
    add_group(dimension, [SKIN_RADIUS], "Glass wool")
    add_group(dimension, [STEEL_RADIUS, SKIN_RADIUS], "domain")
    add_group(dimension - 1, [BORE_RADIUS], "bore")
    add_group(dimension - 1, [SKIN_RADIUS], "skin")
    add_group(dimension - 1, [STEEL_RADIUS], "", 77)


def write_mesh(path, dimension, is_recombined, order, version, options):
    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    build_model(dimension, is_recombined)
    options = {"MeshSizeMax": 0.3, "RecombineAll": is_recombined, "RecombinationAlgorithm": 1, **options}
    for name, value in {"MshFileVersion": version, "ElementOrder": order, **options}.items():
        gmsh.option.setNumber(f"Mesh.{name}", value)
    gmsh.model.mesh.generate(dimension)
    gmsh.write(str(path))
    gmsh.finalize()


def write_assembly(path):
    """Write two unit cubes, of which the second is moved beside the first by its placement in the assembly."""
    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    for _ in range(2):
        gmsh.model.occ.addBox(0, 0, 0, 1, 1, 1)
    gmsh.model.occ.synchronize()
    gmsh.write(str(path))
    gmsh.finalize()
    text = re.sub(r"Open CASCADE STEP translator [\d.]+ 1\.\d", "Brick", path.read_text())
    text = text.replace("#20 = CARTESIAN_POINT('',(0.,", "#20 = CARTESIAN_POINT('',(1.,")
    return re.sub(r"FILE_NAME[^;]*", "FILE_NAME('','',(''),(''),'','','')", text)


def main():
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(ARCHIVE, "w") as archive:
        for name, settings in MESHES.items():
            path = Path(directory, f"{name}.msh")
            write_mesh(path, *settings)
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_LZMA)
        path = Path(directory, "assembly.step")
        archive.writestr(zipfile.ZipInfo(path.name), write_assembly(path), zipfile.ZIP_LZMA)


if __name__ == "__main__":
    main()
