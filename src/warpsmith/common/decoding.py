"""Reads plain JSON data back into the dataclasses that it was written from."""

import dataclasses
import functools
from enum import EnumType
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_JSON_TYPES = {str: str, bool: bool, int: int | float, float: int | float}
_field_types = functools.cache(get_type_hints)


def decode(kind: type[T], data: object) -> T:
    """Ignores fields that it does not know. Raises `TypeError` or `ValueError` for a misfit."""
    value: T = _decode(kind, data, kind.__name__)
    return value


def _decode(kind: Any, data: Any, name: str) -> Any:
    container, parts = get_origin(kind), get_args(kind)
    if NoneType in parts:
        return None if data is None else _decode(parts[0], data, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        types, given = _field_types(kind), _expect(data, dict, name)
        return kind(**{k: _decode(types[k], given[k], k) for k in types.keys() & given.keys()})
    if container in (list, tuple):
        return container(_decode(parts[0], x, name) for x in _expect(data, list | tuple, name))
    if isinstance(container, type) and hasattr(container, "items"):
        return {k: _decode(parts[1], x, k) for k, x in _expect(data, dict, name).items()}
    if isinstance(kind, EnumType):
        return kind(data)
    return _expect(data, _JSON_TYPES.get(kind, object), name)


def _expect(data: Any, kind: Any, name: str) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"{name} can't be {data!r:.40}")
    return data
