"""Turns a JSON schema, a regex or a grammar into llguidance's form."""

import json
from collections.abc import Iterator
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from mpu_compat.messages import Message

from ...errors import SettingError, cause_of

Grammar = dict[str, Any]  # one entry of llguidance's list of grammars

# Given free white space, a small model writes nothing else. A schema cannot loosen these options.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_MOST_PROPERTIES, _LARGEST_DIVISOR = 1000, 10_000  # past these, compiling takes seconds
_LARGEST_EXACT = 2**53 - 1
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|([1-9].{_FOURS}|{_FOURS}00)-02-29)"
_TIME = "..:..:[0-5].(\\.[0-9]{1,6})?(Z|[+-]..:..)"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}  # on top of llguidance's
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}


def unusable(setting: str, cause: str) -> SettingError:
    return SettingError(
        Message("{} cannot be used ({}). Correct or simplify it.", setting, cause), setting
    )


def grammar_of(setting: str, text: str) -> Grammar:
    """`setting` is json_schema, regex or grammar. A grammar is in llama.cpp's GBNF, or in Lark."""
    try:
        if setting == "json_schema":
            return {"json_schema": _prepared(json.loads(text))}
        if setting == "regex":
            return {"lark_grammar": f"start: /{llguidance.regex_to_lark(text, 'd')}/"}
        return {"lark_grammar": any_to_lark(text)}
    except SettingError:
        raise
    except Exception as error:  # the library's errors have no common base
        raise unusable(setting, cause_of(error)[:300]) from None


def whole_grammar(grammar: Grammar, spare_space: bool, forces: bool) -> str:
    """`spare_space` allows one space before the text.

    With `forces`, text that the grammar dictates can only be written in its usual tokens.
    """
    options = json.dumps({"no_forcing": not forces})
    start = 'start: " "? @inner' if spare_space else "start: @inner"
    outer = {"lark_grammar": f"%llguidance {options}\n{start}"}
    return json.dumps({"grammars": [outer, grammar | {"name": "inner"}]})


def _prepared(schema: Any) -> dict[str, Any]:
    """Checks a schema's size, and keeps its objects to the properties that they list.

    Otherwise a model would add keys of its own. With `allOf` or `oneOf` the objects stay open,
    since closing them would change what those keywords mean.
    """
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise unusable("json_schema", Message("it is not a JSON object"))
    parts = list(_subschemas(schema))
    may_close = not any(part.keys() & {"allOf", "oneOf"} for part in parts) and not any(
        "properties" in part and part.keys() & _COMBINERS for part in parts
    )
    for part in parts:
        properties, divisor = part.get("properties") or {}, part.get("multipleOf", 0)
        if len(properties) > _MOST_PROPERTIES:
            too_many = Message("an object has over {:,} properties", _MOST_PROPERTIES)
            raise unusable("json_schema", too_many)
        if divisor > _LARGEST_DIVISOR:
            raise unusable("json_schema", Message("multipleOf is over {:,}", _LARGEST_DIVISOR))
        if not isinstance(part.get("required", []), list):
            raise unusable("json_schema", Message("required is not a list of names"))
        _narrow(part)
        needs_others = "minProperties" in part or {*part.get("required", ())} - {*properties}
        if may_close and properties and not needs_others:
            part.setdefault("additionalProperties", False)
    return schema | {"x-guidance": _JSON_OPTIONS}


def _narrow(part: dict[str, Any]) -> None:
    """Rules out what llguidance would allow and a validator would not.

    It holds numbers as doubles, and its formats allow any February 29 and a 60th second.
    """
    for value in [part.get("const"), *part.get("enum", ())]:
        if isinstance(value, int) and abs(value) > _LARGEST_EXACT:
            raise unusable(
                "json_schema", Message("a whole number in it is beyond {:,}", _LARGEST_EXACT)
            )
    for bound in part.keys() & {"maximum", "exclusiveMaximum"}:
        part[bound] = min(part[bound], _LARGEST_EXACT)
    for bound in part.keys() & {"minimum", "exclusiveMinimum"}:
        part[bound] = max(part[bound], -_LARGEST_EXACT)
    if pattern := _FORMATS.get(str(part.get("format"))):
        part.setdefault("pattern", f"^{pattern}$")


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yields a schema and all the schemas in it, but not data such as the values of an `enum`."""
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        inner += named.values() if isinstance(named := schema.get(key), dict) else ()
    for key in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        inner += listed if isinstance(listed := schema.get(key), list) else ()
    for part in inner:
        yield from _subschemas(part)
