"""JSON Schemas as a user gives them: reading, checking and narrowing one. Nothing here needs llguidance or torch."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Iterator, Mapping

from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.setting_names import setting

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_KINDS: Mapping[str, Any] = {  # Of the keywords that are read here. llguidance checks the others.
    **dict.fromkeys(("allOf", "enum", "required"), list),
    **dict.fromkeys((*_NAME_SCHEMAS, "x-guidance"), dict),
    **{"$ref": str, "pattern": str, "type": (str, list)},
}
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_ABOUT_KEYS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}


def schema_text(given: Any) -> str:
    """A dict, a file, a Pydantic class or JSON text, as JSON text. That is hashable, and keeps the keys' order."""
    name = setting("json_schema")
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        elif isinstance(given, (str, os.PathLike)):
            given = json.loads(Path(given).read_bytes())
        elif isinstance(given, type) and hasattr(given, "model_json_schema"):
            given = given.model_json_schema()
        text = json.dumps(dict(given), allow_nan=False) if isinstance(given, Mapping) else None
    except FileNotFoundError:
        raise NotFoundError(f"There is no file {str(given)!r:.200}. Give {name} a file's name, or a schema.") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{name} can't be read as JSON: {first_line(error).rstrip('.')}. Mend it.") from None
    if text is None:
        raise UserError(f"{name} must be a dict, a file of a JSON object or a Pydantic class, not {given!r:.80}.")
    for schema in subschemas(json.loads(text)):
        for keyword, kind in _KINDS.items():
            if keyword in schema and not isinstance(schema[keyword], kind):
                raise UserError(f"{name} has {keyword}: {schema[keyword]!r:.80}, which JSON Schema forbids. Mend it.")
        if not schema.get("$ref", "#").startswith("#"):
            raise UserError(
                f"{name} refers to {schema['$ref']!r:.200}, and no other document is ever fetched. Copy that schema "
                "into $defs, and refer to it as '#/$defs/name'."
            )
    return text


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all within it, apart from `true` and `false`."""
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, dict):
            yield each
            waiting += [each.get(keyword) for keyword in _HOLD_SCHEMAS]
            waiting += [
                list(each[keyword].values()) for keyword in _NAME_SCHEMAS if isinstance(each.get(keyword), dict)
            ]


def narrowed(text: str) -> dict[str, Any]:
    """The schema, with no keys but the listed ones in an object that lists some and is silent on others.

    JSON Schema allows any other key there, and so would pass a model's misspelling. Where schemas combine, one may
    allow a key that only another lists, so such a schema stays as it is.
    """
    root = json.loads(text)
    schemas = list(subschemas(root))
    if any(map(_combines, schemas)):
        return root
    for each in schemas:
        listed, required = each.get("properties"), each.get("required") or []
        if listed and "minProperties" not in each and all(str(key) in listed for key in required):
            each.setdefault("additionalProperties", False)
    return root


def _combines(schema: Mapping[str, Any]) -> bool:
    parts = len(_COMBINING & schema.keys()) + bool(_ABOUT_KEYS & schema.keys())
    return parts > 1 or len(schema.get("allOf", ())) > 1


def literal_text(schema: Mapping[str, Any]) -> str:
    """The characters that one schema's own punctuation, keys and constants need."""
    kinds = schema.get("type") or []
    kinds = {kinds} if isinstance(kinds, str) else {*map(str, kinds)}
    constants = [*schema.get("enum", []), *([schema["const"]] if "const" in schema else [])]
    if constants:
        return "".join(json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in constants)
    keys = [key for key, value in schema.get("properties", {}).items() if value is not False]
    if keys or schema.get("required"):
        kinds.add("object")
    digits = "0123456789"
    needs = {"object": '{}":,', "array": "[],", "string": '"', "integer": digits, "number": f"{digits}."}
    needs.update(boolean="truefalse", null="null")
    names = (json.dumps(key, ensure_ascii=False) for key in (*keys, *schema.get("required", [])))
    return "".join([*(needs.get(kind, "") for kind in kinds), *names])
