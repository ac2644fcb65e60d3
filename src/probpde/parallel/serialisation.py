"""Serialises task results as records that contain only data: a line of JSON, followed by the array buffers."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def encode_record(value: object) -> bytes:
    """Encode any nesting of numbers, strings, None, arrays, sequences, mappings, named tuples and dataclasses."""
    buffers: list[bytes] = []
    header = json.dumps(_to_json_value(value, buffers))
    return b"".join([header.encode(), b"\n", *buffers])


def _to_json_value(value: Any, buffers: list[bytes]) -> object:
    """Convert `value` to JSON types, and append the bytes of its arrays to `buffers`."""
    if isinstance(value, np.ndarray):
        buffers.append(value.tobytes())
        return {"array": [value.dtype.str, value.shape]}
    if value is None or isinstance(value, str | float | int):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {"mapping": [[key, _to_json_value(item, buffers)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {type(value).__name__: [_to_json_value(getattr(value, field.name), buffers) for field in fields]}
    items = [_to_json_value(item, buffers) for item in value]
    is_named_tuple = hasattr(value, "_fields")
    return {type(value).__name__: items} if is_named_tuple else items


def decode_record(record: bytes, allowed_types: Sequence[type] = ()) -> Any:
    """Decode `record`, instantiating no class outside `allowed_types`. Sequences are decoded as lists.

    >>> decode_record(encode_record({"a": (np.eye(1), None)}))
    {'a': [array([[1.]]), None]}
    """
    types_by_name = {allowed_type.__name__: allowed_type for allowed_type in allowed_types}
    header_length = record.index(b"\n") + 1
    offset = header_length

    def decode_object(tagged_object: dict[str, Any]) -> object:
        nonlocal offset
        [(tag, items)] = tagged_object.items()
        if tag == "array":
            dtype, shape = items
            array = np.frombuffer(record, dtype, math.prod(shape), offset)
            offset += array.nbytes
            return array.reshape(shape).copy()
        if tag == "mapping":
            return dict(items)
        return types_by_name[tag](*items)

    return json.loads(record[:header_length], object_hook=decode_object)
