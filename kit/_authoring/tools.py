"""A workflow as an agent tool: JSON Schema out, JSON arguments in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from .._model.errors import PayloadError
from .._model.signatures import Signature
from .._model.values import models
from .._model.values.codec import Codec, json_payload


def schema(signature: Signature, description: str | None) -> dict[str, Any]:
    schemas, definitions = _schemas(list(signature.arguments.values()))
    properties = dict(zip(signature.arguments, schemas, strict=True))
    for name, default in signature.defaults.items():
        with suppress(TypeError):  # A default that JSON cannot show is only left out.
            properties[name] = {**properties[name], "default": msgspec.json.decode(msgspec.json.encode(default))}
    parameters = {
        "type": "object",
        **({"description": description} if description else {}),
        "properties": properties,
        "required": list(signature.required),
        "additionalProperties": False,
    }
    (result,), result_definitions = _schemas([signature.result])
    return {"input": parameters | definitions, "output": result | result_definitions}


def _schemas(codecs: list[Codec]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    custom: dict[str, Any] = {}
    flat, definitions = msgspec.json.schema_components(
        [annotation for codec in codecs for annotation in codec.alternatives],
        schema_hook=lambda kind: models.json_schema(kind, custom),
    )
    remaining = iter(flat)
    choices = [[next(remaining) for _ in codec.alternatives] for codec in codecs]
    definitions |= custom
    schemas = [choice[0] if len(choice) == 1 else {"anyOf": choice} for choice in choices]
    return schemas, {"$defs": definitions} if definitions else {}


def json_arguments(arguments: Mapping[str, Any] | str | bytes, workflow: str) -> dict[str, bytes]:
    try:
        text = arguments if isinstance(arguments, str | bytes) else msgspec.json.encode(arguments)
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, TypeError, ValueError, RecursionError) as error:
        raise PayloadError(f"the arguments of {workflow}() must be a JSON object: {error}") from None
    return {name: json_payload(bytes(value)) for name, value in fields.items()}
