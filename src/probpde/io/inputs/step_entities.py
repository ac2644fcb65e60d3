"""The text of a STEP file: its completeness, its unit of length, and the names of the parts of an assembly.

OpenCASCADE reads the geometry. It skips what is missing without an error, and does not report the unit.
"""

import re

from probpde.errors import InputError

NO_SOLID_MESSAGE = "it has no solid; export closed solids, not surfaces or curves"

_STRING = r"'(?:[^']|'')*+'"
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|/\*.*?\*/", re.DOTALL)
_ENTITY = re.compile(rf"#(\d+)\s*=\s*((?:[^;']++|{_STRING})*+);")
_STRING_OR_REFERENCE = re.compile(rf"{_STRING}|#(\d+)")
_OCCURRENCE = "NEXT_ASSEMBLY_USAGE_OCCURRENCE"
# The symbol of each multiple of the metre, and its length in millimetres.
_UNITS_BY_PREFIX = {
    "$": ("m", 1e3),
    ".KILO.": ("km", 1e6),
    ".DECI.": ("dm", 1e2),
    ".CENTI.": ("cm", 10.0),
    ".MILLI.": ("mm", 1.0),
    ".MICRO.": ("µm", 1e-3),
    ".NANO.": ("nm", 1e-6),
}
_DEFAULT_UNIT = _UNITS_BY_PREFIX[".MILLI."]


class StepEntities:
    """The entities of a complete STEP file."""

    def __init__(self, text: str) -> None:
        self._text = _STRING_OR_COMMENT.sub(lambda match: match[1] or "", text).lstrip()
        if not self._text.startswith("ISO-10303-21"):
            raise InputError("this is not a STEP file, which starts with ISO-10303-21; export it again, uncompressed")
        if "END-ISO-10303-21" not in self._text:
            raise InputError("the file is truncated, since END-ISO-10303-21 is missing; export or copy it again")
        self._entities = {int(match[1]): match[2] for match in _ENTITY.finditer(self._text)}
        references = {number for entity in self._entities.values() for number in _list_references(entity)}
        if missing := references - self._entities.keys():
            raise InputError(f"the file is damaged, since the entity #{min(missing)} is missing; export it again")
        if not re.search("MANIFOLD_SOLID_BREP|BREP_WITH_VOIDS|FACETED_BREP", self._text):
            raise InputError(NO_SOLID_MESSAGE)

    def find_length_unit(self) -> tuple[str, float]:
        """Return the name of the unit of the coordinates, and its length in millimetres.

        It is the millimetre if the parts of an assembly have different units.
        """
        contexts = [entity for entity in self._entities.values() if "GLOBAL_UNIT_ASSIGNED_CONTEXT" in entity]
        entities = {self._entities[number] for context in contexts for number in _list_references(context)}
        try:
            units = sorted(self._parse_length_unit(entity) for entity in entities if "LENGTH_UNIT" in entity)
        except LookupError, RecursionError, ValueError:
            raise InputError("its unit of length is not understood; export it in millimetres") from None
        lengths = {f"{length:.9g}" for _, length in units}
        return units[0] if len(lengths) == 1 else _DEFAULT_UNIT

    def _parse_length_unit(self, entity: str) -> tuple[str, float]:
        if conversion := re.search(r"CONVERSION_BASED_UNIT\s*\(\s*'([^']*)'\s*,\s*#(\d+)", entity):
            measure = self._entities[int(conversion[2])]
            (factor,) = map(float, re.findall(r"LENGTH_MEASURE\s*\(([^)]*)\)", measure))
            if not 0 < factor < float("inf"):
                raise ValueError(factor)
            _, base_length = self._parse_length_unit(self._entities[_list_references(measure)[0]])
            return conversion[1].lower(), factor * base_length
        return _UNITS_BY_PREFIX[re.findall(r"SI_UNIT\s*\(\s*([^,\s]+)", entity)[0]]

    def encode_with_product_names(self) -> bytes:
        """Return the file with each instance in an assembly named after its product.

        Netgen reports only the name of the instance, which is a serial number such as NAUO3 in most files.
        """

        def rename_instance(match: re.Match[str]) -> str:
            references = _list_references(match[2]) if match[2].startswith(_OCCURRENCE) else []
            if len(references) != 2:
                return match[0]
            parent, child = references
            name = self._find_product_name(child)
            return f"#{match[1]}={_OCCURRENCE}({name},{name},{name},#{parent},#{child},$);"

        return _ENTITY.sub(rename_instance, self._text).encode()

    def _find_product_name(self, definition: int) -> str:
        """Return the quoted name of a product definition's product, which it refers to through a formation."""
        try:
            formation = self._entities[_list_references(self._entities[definition])[0]]
            identifier, name, *_ = re.findall(_STRING, self._entities[_list_references(formation)[0]])
        except LookupError, ValueError:
            return "''"
        return name if name.strip("' ") else identifier


def _list_references(entity: str) -> list[int]:
    return [int(number) for number in _STRING_OR_REFERENCE.findall(entity) if number]
