"""Gmsh and STEP files of an insulated pipe, and its temperature in closed form."""

import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import probpde

BORE_RADIUS, STEEL_RADIUS, SKIN_RADIUS = 0.4, 0.7, 1.0
LENGTH = 0.5
_ARCHIVE = Path(__file__).parent / "data" / "gmsh-meshes.zip"


def extract_fixture(file_name, directory):
    """Return the path of a file that tools/make_gmsh_fixtures.py wrote."""
    with zipfile.ZipFile(_ARCHIVE) as archive:
        return Path(archive.extract(file_name, directory))


def extract_mesh(name, directory):
    return extract_fixture(f"{name}.msh", directory)


def import_occ():
    return pytest.importorskip("netgen.occ")


def encode_step(shape):
    with TemporaryDirectory() as directory:
        path = Path(directory, "shape.step")
        shape.WriteStep(str(path))
        return path.read_text()


@cache
def encode_pipe_step():
    occ = import_occ()
    solids = []
    for name, inner_radius, outer_radius in [("steel", BORE_RADIUS, STEEL_RADIUS), ("Glass wool", STEEL_RADIUS, 1)]:
        inner = occ.Cylinder((0, 0, 0), occ.Z, inner_radius, LENGTH, mantle="bore" if name == "steel" else None)
        outer = occ.Cylinder((0, 0, 0), occ.Z, outer_radius, LENGTH, mantle=None if name == "steel" else "skin")
        solids.append(outer - inner)
        solids[-1].solids.name = name
    return encode_step(occ.Compound(solids))


def write_pipe(name, directory):
    """Return the path of the STEP file if `name` is "step", and otherwise that of a mesh."""
    if name != "step":
        return extract_mesh(name, directory)
    path = directory / "pipe.step"
    path.write_text(encode_pipe_step())
    return path


def build_pipe_problem(path, dimension=None, **overrides):
    dimension = dimension or (2 if path.stem.startswith(("triangle", "quad")) else 3)
    keys = {
        "fields": ["T"],
        "equations": ["div(k*grad(T)) = 0"],
        "domain": dict(list({"x": [-1, 1], "y": [-1, 1], "z": [0, LENGTH]}.items())[:dimension]),
        "outline": {"file": str(path)},
        "define": {"k": "where(steel, 20, 1)"},
        "conditions": {"bore": "T = 1", "skin": "-k*dn(T) = 5*T", "boundary": "dn(T) = 0"},
    }
    return probpde.Problem(**keys | overrides)


def compute_pipe_temperature(points):
    def compute_resistance(radius):
        return np.log(np.minimum(radius, STEEL_RADIUS) / BORE_RADIUS) / 20 + np.log(
            np.maximum(radius / STEEL_RADIUS, 1)
        )

    return 1 - compute_resistance(np.hypot(*points.T[:2])) / (compute_resistance(SKIN_RADIUS) + 1 / (5 * SKIN_RADIUS))


def draw_pipe_points(dimension, radii, seed=0):
    generator = np.random.default_rng(seed)
    angles = generator.uniform(0, 2 * np.pi, len(radii))
    heights = generator.uniform(0, LENGTH, len(radii))
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])[:, :dimension]
