"""The shape of an event type, in a form that no library's version can change.

A shape is "int", "float", "str", "bool" or "json"; `[shape]` for a list; or `{field: shape}`.
"""

from typing import Any

from msgspec import inspect

from simledger.events.event import Event

_MAX_INFERRED_FIELDS = 1000
_SCALARS: dict[type, str] = {
    inspect.IntType: "int",
    inspect.FloatType: "float",
    inspect.BoolType: "bool",
    inspect.StrType: "str",
    inspect.BytesType: "str",
    inspect.DateType: "str",
    inspect.DateTimeType: "str",
    inspect.DecimalType: "str",
}


def shape_of(kind: type[Event]) -> dict[str, Any]:
    shape: dict[str, Any] = _shape(inspect.type_info(kind), ())
    return shape


def _shape(info: inspect.Type, within: tuple[type, ...]) -> Any:
    match info:
        case inspect.Metadata(type=inner):
            return _shape(inner, within)
        case inspect.StructType(cls=cls, fields=fields) if cls not in within:
            return {field.encode_name: _shape(field.type, (*within, cls)) for field in fields}
        case inspect.CollectionType(item_type=item):
            return [_shape(item, within)]
        case inspect.TupleType(item_types=items):
            return [common_shape([_shape(item, within) for item in items])]
        case inspect.UnionType(types=options):
            present = [option for option in options if not isinstance(option, inspect.NoneType)]
            return common_shape([_shape(option, within) for option in present])
        case inspect.LiteralType(values=values):
            return common_shape([type(value).__name__ for value in values if value is not None])
        case inspect.EnumType(cls=cls):
            return common_shape([type(member.value).__name__ for member in cls])
    return _SCALARS.get(type(info), "json")


def common_shape(shapes: list[Any]) -> Any:
    """The narrowest shape that holds a value of any of `shapes`."""
    if shapes and all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    if shapes and all(shape in ("int", "float") for shape in shapes):
        return "float"
    return "json"


def shape_of_values(values: list[Any]) -> Any:
    """The narrowest shape that holds these JSON values, any of which may be null."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, dict) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        if 0 < len(keys) <= _MAX_INFERRED_FIELDS and all(keys):
            return {key: shape_of_values([value.get(key) for value in present]) for key in keys}
    if present and all(isinstance(value, list) for value in present):
        item = shape_of_values([item for value in present for item in value])
        return [item] if item in ("int", "float", "str") else "json"
    if any(type(value) is int and abs(value) >= 2**63 for value in present):
        return "json"
    names = [type(value).__name__ for value in present]
    return common_shape([name if name in _SCALARS.values() else "json" for name in names])
