"""The physical groups of a Gmsh file.

meshio reads the nodes and the elements. It keeps only one group for each name, and in format 4.1 only one unnamed
group for each element, and it fails if some elements are in no group. So the groups are read here.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probpde.errors import InputError
from probpde.io.text import decode_text
from probpde.numerics.arrays import Mask

_HEADER = re.compile(rb"\$MeshFormat\s+(\S+)\s+([01])\s+(\d+)")
# Sections are matched at the start of a line, which binary data is most unlikely to imitate.
_ENTITIES = re.compile(rb"^\$Entities\r?\n(.*?)^\$EndEntities\r?\n", re.DOTALL | re.MULTILINE)
_NAMES = re.compile(rb"^\$PhysicalNames\r?\n(.*?)^\$EndPhysicalNames\r?\n", re.DOTALL | re.MULTILINE)
_NAME_LINE = re.compile(r'^\s*(\d+)\s+(-?\d+)\s+"(.*)"\s*$', re.MULTILINE)


class Group(NamedTuple):
    label: str
    masks: list[Mask]
    """Whether each element is a member, for each of meshio's blocks of the group's dimension."""


def is_gmsh_file(content: bytes) -> bool:
    return _HEADER.search(content[:10_000]) is not None


class GmshGroups:
    """The groups of one file.

    Attributes:
        mesh_content: The file without the sections that define groups, for meshio.
    """

    def __init__(self, content: bytes) -> None:
        header = _HEADER.search(content)
        if header is None or b"$EndElements" not in content:
            raise InputError("the file is truncated, since $EndElements is missing; export or copy it again")
        names = _NAMES.search(content)
        # The padding makes the text long enough for its encoding to be detected.
        lines = _NAME_LINE.findall(decode_text(names[1] + b"    ", "$PhysicalNames")) if names else []
        self._names = {(int(dimension), abs(int(tag))): name.strip() for dimension, tag, name in lines}
        self.mesh_content = _NAMES.sub(b"", content, count=1)
        self._entity_tags: dict[tuple[int, int], list[int]] | None = None
        if header[1] == b"4.1" and (entities := _ENTITIES.search(content)):
            try:
                self._entity_tags = _parse_entities(entities[1], header[2] == b"1", int(header[3]))
            except ValueError, StopIteration, KeyError, struct.error:
                raise InputError("its section $Entities is damaged; export it again") from None
            self.mesh_content = _ENTITIES.sub(b"", self.mesh_content, count=1)

    def list_groups(self, mesh: Any, dimension: int, kind: str) -> list[Group]:
        """Return the physical groups of `dimension`, or the elementary entities if there are none.

        Args:
            mesh: As meshio read it from `mesh_content`.
            dimension: That of the elements.
            kind: The label of an unnamed group is this word followed by its number.
        """
        block_indices = [index for index, block in enumerate(mesh.cells) if block.dim == dimension and len(block)]

        def get_tags(key: str) -> list[Any]:
            tags = mesh.cell_data.get(key)
            return [np.abs(tags[index]) if tags else np.zeros(len(mesh.cells[index])) for index in block_indices]

        entities = get_tags("gmsh:geometrical")
        element_tags = entities if self._entity_tags is not None else get_tags("gmsh:physical")
        members = defaultdict[int, list[int]](list)
        for element_tag in _list_distinct_tags(element_tags):
            for tag in (
                [element_tag] if self._entity_tags is None else self._entity_tags.get((dimension, element_tag), ())
            ):
                members[tag].append(element_tag)
        if not members:
            tags = _list_distinct_tags(entities)
            return [Group(f"{kind}{tag}", [block_tags == tag for block_tags in entities]) for tag in tags]
        tags_by_label = defaultdict[str, list[int]](list)
        for tag in sorted(members):
            tags_by_label[self._names.get((dimension, tag)) or f"{kind}{tag}"] += members[tag]
        return [
            Group(label, [np.isin(block_tags, tags) for block_tags in element_tags])
            for label, tags in tags_by_label.items()
        ]


def _list_distinct_tags(tags_by_block: list[Any]) -> list[int]:
    """The tag 0 means none."""
    return sorted({int(tag) for tags in tags_by_block for tag in np.unique(tags)} - {0})


def _parse_entities(section: bytes, is_binary: bool, size_bytes: int) -> dict[tuple[int, int], list[int]]:
    """Return the physical tags of each entity of format 4.1, by its dimension and tag."""
    size_code = {4: "I", 8: "Q"}[size_bytes]
    words = iter(() if is_binary else section.split())
    offset = 0

    def read_numbers(code: str, count: int) -> list[Any]:
        nonlocal offset
        if not is_binary:
            return [(float if code == "d" else int)(next(words)) for _ in range(count)]
        layout = struct.Struct(f"={count}{code}")
        offset += layout.size
        return list(layout.unpack_from(section, offset - layout.size))

    def iterate_entities() -> Iterator[int]:
        for dimension, count in enumerate(read_numbers(size_code, 4)):
            yield from (dimension for _ in range(count))

    physical_tags = {}
    for dimension in iterate_entities():
        (tag,) = read_numbers("i", 1)
        read_numbers("d", 6 if dimension else 3)  # The bounding box.
        physical_tags[dimension, tag] = [abs(tag) for tag in read_numbers("i", *read_numbers(size_code, 1))]
        if dimension:
            read_numbers("i", *read_numbers(size_code, 1))  # The entities that bound it.
    return physical_tags
