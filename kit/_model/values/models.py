"""The classes that msgspec leaves to a hook: pydantic models, and standard types such as paths."""

from collections.abc import Iterable
from typing import Any, get_origin

from .shapes import is_model, type_name
from .standard import CONTAINERS, LEAVES
from .tagged import Fields

_STANDARD = {**LEAVES, **CONTAINERS}


def from_stored(annotation: Any, data: Any) -> Any:
    kind = get_origin(annotation) or annotation
    if is_model(kind):
        model = kind.model_validate(data, strict=False, by_alias=False, by_name=True)
        _restore_unset(model, data)
        return model
    if isinstance(data, kind):
        return data
    raise TypeError(f"Expected `{type_name(kind)}`, got `{type_name(type(data))}`")


def from_json(annotation: Any, data: Any) -> Any:
    kind = get_origin(annotation) or annotation
    if is_model(kind):
        return kind.model_validate(data, strict=False)
    if _is_standard(kind):
        return kind(data)
    return from_stored(annotation, data)


def json_schema(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema of `kind`. Those of the classes that it refers to are added to `definitions`."""
    if is_model(kind):
        schema: dict[str, Any] = kind.model_json_schema()
        definitions |= schema.pop("$defs", {})
        return schema
    if _is_standard(kind) and kind not in CONTAINERS:
        return {"type": "string"}
    return {"description": type_name(kind)}


def _is_standard(kind: Any) -> bool:
    return kind is not object and any(issubclass(standard, kind) for standard in _STANDARD)


def _restore_unset(value: Any, data: Any) -> None:
    """Every field is stored, since defaults can change, but a model also knows which it was given."""
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(data, Fields):
        if is_model(type(value)):
            value.model_fields_set.difference_update(data.unset)
        pairs = ((getattr(value, name, None), item) for name, item in data.items())
    elif isinstance(data, dict) and isinstance(value, dict):
        pairs = zip(value.values(), data.values(), strict=False)
    elif isinstance(data, list | tuple) and isinstance(value, list | tuple):
        pairs = zip(value, data, strict=False)
    for inner, inner_data in pairs:
        if isinstance(inner_data, dict | list | tuple):
            _restore_unset(inner, inner_data)
