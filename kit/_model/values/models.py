"""The classes that msgspec leaves to a hook: pydantic models, and standard types such as paths."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, get_args, get_origin

from .shapes import SCALARS, is_model, type_name
from .standard import CONTAINERS, LEAVES
from .tagged import Fields

_STANDARD = {**LEAVES, **CONTAINERS}
_SEQUENCES = (list, tuple, deque)


def from_stored(annotation: Any, data: Any) -> Any:
    if is_model(annotation):
        model = annotation.model_validate(data, strict=False, by_alias=False, by_name=True)
        _restore_unset(model, data)
        return model
    if isinstance(data, kind := get_origin(annotation) or annotation):
        return data
    raise TypeError(f"Expected `{type_name(kind)}`, got `{type_name(type(data))}`")


def from_json(annotation: Any, data: Any) -> Any:
    kind = get_origin(annotation) or annotation
    if is_model(kind):
        return kind.model_validate(data, strict=False)
    if _is_standard(kind):
        return kind(data)
    return from_stored(annotation, data)


def constraint_check(annotation: Any) -> Callable[[Any], object] | None:
    """msgspec passes over pydantic's constraints, as in `PositiveInt`, so pydantic has to check them."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not _has_constraints(annotation):
        return None
    adapter = pydantic.TypeAdapter(tuple[annotation], config={"arbitrary_types_allowed": True})
    return lambda value: adapter.validate_python((value,))


def _has_constraints(annotation: Any) -> bool:
    makers = (type(it).__module__ for it in getattr(annotation, "__metadata__", ()))
    return any(it.startswith(("pydantic", "annotated_types")) for it in makers) or any(
        map(_has_constraints, get_args(annotation))
    )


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
    if getattr(type(value), "__pydantic_root_model__", False):
        _restore_unset(value.root, data)
    elif type(data) is Fields:
        if data.unset and is_model(type(value)):
            value.__pydantic_fields_set__.difference_update(data.unset)
        for name, item in data.items():
            if type(item) not in SCALARS:
                _restore_unset(getattr(value, name, None), item)
    elif type(data) is dict and isinstance(value, dict):
        _restore_unset(list(value.values()), list(data.values()))
    elif isinstance(value, _SEQUENCES) and isinstance(data, _SEQUENCES):
        for inner, item in zip(value, data, strict=False):
            if type(item) not in SCALARS:
                _restore_unset(inner, item)
