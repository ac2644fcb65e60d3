"""The names by which formulas refer to the solids and faces of a problem's shape files."""

import itertools
import re
import unicodedata
from collections.abc import Callable

from probpde.errors import prefix_errors
from probpde.model.formulas.expressions import TIME, DerivativeSymbols
from probpde.model.formulas.parser import is_name
from probpde.model.formulas.regions import NamedRegion
from probpde.model.geometry.domain import get_shape_key_path, get_shape_specs
from probpde.model.geometry.shapes import AbstractShape
from probpde.model.schema import ProblemSpec

_RESERVED_NAMES = ("boundary", "domain", "outline", "pi")


def name_regions(spec: ProblemSpec, read_shape: Callable[[str], AbstractShape]) -> dict[str, NamedRegion]:
    """Return the solids and faces of the outline, and the faces of the holes, by their names in formulas.

    A name that the problem uses for anything else keeps that meaning, and the region's name gets a suffix.
    """
    candidates = []
    for shape_name, shape_spec in get_shape_specs(spec).items():
        if shape_spec.file is None:
            continue
        with prefix_errors(get_shape_key_path(shape_name)):
            shape = read_shape(shape_spec.file)
        # `build_domain` rejects a shape with too many coordinates.
        if shape.dimension <= len(spec.domain.keys() - {TIME}):
            is_hole = shape_name != "outline"
            regions = [region for region in shape.regions if not is_hole or region.kind == "face"]
            candidates += [(f"{shape_name} {region.label}" if is_hole else region.label, region) for region in regions]

    used_names = {*_RESERVED_NAMES, *spec.fields, *spec.scalars, *spec.domain, *spec.holes}
    for owner in (spec, *spec.experiments.values()):
        used_names.update(owner.define, owner.parameters, owner.tables)
    symbols = DerivativeSymbols(spec.fields, list(spec.domain), spec.scalars)
    names = {}
    # A label that is valid as it is has priority over another that is spelled the same way.
    for index, (label, region) in sorted(enumerate(candidates), key=lambda item: not is_name(item[1][0])):
        stem = _spell_label(label, region.kind)
        suffixes = itertools.chain(["", f"_{region.kind}"], (f"_{region.kind}{n}" for n in itertools.count(2)))
        spellings = (stem + suffix for suffix in suffixes)
        names[index] = next(
            name for name in spellings if is_name(name) and name not in used_names and not symbols.parse_term(name)
        )
        used_names.add(names[index])
    return {names[index]: NamedRegion(names[index], region) for index, (_, region) in enumerate(candidates)}


def _spell_label(label: str, kind: str) -> str:
    """Return `label` as an identifier.

    >>> [_spell_label(label, "face") for label in ("Hot face", "pin (2):1", "2nd", "m²")]
    ['Hot_face', 'pin_2_1', 'face_2nd', 'm2']
    """
    characters = (c if f"_{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", label))
    stem = "_".join(re.findall(r"\w+", "".join(characters)))
    return stem if stem.isidentifier() else f"{kind}_{stem}".removesuffix("_")
