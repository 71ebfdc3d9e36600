"""Dataclasses as flat named arrays, so that they can be stored without pickle."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from io import BytesIO
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import pyarrow as pa

from watchnext.numerics.types import Array


def pack(value: Any, path: str = "") -> dict[str, Array]:
    """A value is None, a NumPy array, a number, a string, a list of JSON values, an Arrow string array without
    nulls, or a dataclass or string-keyed dict of such values."""
    if value is None:
        return {}
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, dict):
        parts = {"keys": list(value)} | {str(index): part for index, part in enumerate(value.values())}
    elif isinstance(value, list):
        return {f"{path}:json": np.frombuffer(json.dumps(value).encode(), np.uint8)}
    elif isinstance(value, pa.Array):
        _, offsets, data = value.cast(pa.large_string()).buffers()
        offsets = np.frombuffer(offsets, np.int64)[value.offset : value.offset + len(value) + 1]
        return {f"{path}:offsets": offsets, f"{path}:utf8": np.frombuffer(data or b"", np.uint8)}
    else:
        return {path: np.asarray(value)}
    return {key: array for name, part in parts.items() for key, array in pack(part, f"{path}.{name}").items()}


def unpack(kind: Any, arrays: Mapping[str, Array], path: str = "") -> Any:
    """`kind` is the value's type annotation. A dict field whose values have different dataclasses names them in
    `field(metadata={"kinds": {key: class}})`."""
    return _unpack(kind, arrays, path, {})


def to_bytes(arrays: Mapping[str, Array]) -> bytes:
    np.savez(file := BytesIO(), allow_pickle=False, **arrays)
    return file.getvalue()


def from_bytes(data: bytes) -> dict[str, Array]:
    return dict(np.load(BytesIO(data), allow_pickle=False))


def _unpack(kind: Any, arrays: Mapping[str, Array], path: str, kinds_by_key: Mapping[str, Any]) -> Any:
    if path in arrays:
        return arrays[path].item() if arrays[path].ndim == 0 else arrays[path]
    if f"{path}:json" in arrays:
        return json.loads(arrays[f"{path}:json"].tobytes())
    if f"{path}:offsets" in arrays:
        offsets, data = arrays[f"{path}:offsets"], arrays[f"{path}:utf8"]
        return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    if type(None) in options and not any(key.startswith(f"{path}.") for key in arrays):
        return None
    for option in options:
        if get_origin(option) is dict:
            return {
                key: _unpack(kinds_by_key.get(key, get_args(option)[1]), arrays, f"{path}.{index}", {})
                for index, key in enumerate(_unpack(list, arrays, f"{path}.keys", {}))
            }
        if isinstance(option, type) and is_dataclass(option):
            hints = get_type_hints(option)
            values = {
                field.name: _unpack(hints[field.name], arrays, f"{path}.{field.name}", field.metadata.get("kinds", {}))
                for field in fields(option)
            }
            return option(**values)
    raise KeyError(path)
