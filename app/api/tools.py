"""A `tool_choice` that demands a call: the reply is constrained to the JSON of one."""

import json
import re
import secrets
from typing import Any, NamedTuple

from model.errors import SettingError

_MOST_TOOLS = 128
_GIVE_ARGUMENTS = (  # a tool whose schema has none of these keywords takes no arguments
    *("properties", "additionalProperties", "patternProperties", "required"),
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
)
_CALL_HEAD = re.compile(r'\{"name": ?(".*?(?<!\\)"), ?"arguments": ?')


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]
    given: dict[str, Any]  # as the request has it, for the chat template


def demanded(tools: Any, choice: Any) -> list[Tool]:
    """Returns the tools of which one must be called. It is empty if an answer will do."""
    if choice in (None, "auto", "none"):
        return []
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (choice == "required" or isinstance(name, str)):
        message = (
            'tool_choice must be "auto", "none", "required" or an object that names a function.'
        )
        raise SettingError(message, "tool_choice")
    if not isinstance(tools, list) or not 0 < len(tools) <= _MOST_TOOLS:
        raise SettingError(
            f"tool_choice demands a call, so give 1 to {_MOST_TOOLS} tools.", "tools"
        )
    found = [tool for tool in map(_tool, tools) if name in (None, tool.name)]
    if not found:
        raise SettingError("tool_choice names a function that is not in tools.", "tool_choice")
    return found


def _tool(given: Any) -> Tool:
    function = given.get("function") if isinstance(given, dict) else None
    if isinstance(function, dict) and isinstance(name := function.get("name"), str):
        parameters = function.get("parameters") or {}
        if isinstance(parameters, dict):
            return Tool(name, parameters, given)
    raise SettingError("Each of tools must be a function with a name and a schema.", "tools")


def schema_of_call(tools: list[Tool]) -> dict[str, Any]:
    calls = []
    for number, tool in enumerate(tools):
        arguments = {"type": "object"} | _moved(
            tool.parameters, f"#/anyOf/{number}/properties/arguments"
        )
        arguments.pop("$id", None)  # it would make the references relative to this part
        if not any(map(arguments.get, _GIVE_ARGUMENTS)):
            arguments = {"const": {}}
        properties = {"name": {"const": tool.name}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": [*properties]})
    return {"anyOf": calls}


def _moved(schema: Any, root: str, depth: int = 0) -> Any:
    """Makes a schema's references to its own parts point below `root`."""
    if depth > 100:
        raise SettingError("The schemas in tools are nested too deeply. Simplify them.", "tools")
    if isinstance(schema, list):
        return [_moved(part, root, depth + 1) for part in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(part, root, depth + 1) for key, part in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved


def with_tools_described(messages: list[dict[str, Any]], tools: list[Tool]) -> list[dict[str, Any]]:
    """Tells the model of the tools in its system message, for a template that shows none."""
    listed = "\n".join(json.dumps(tool.given["function"], ensure_ascii=False) for tool in tools)
    text = f"Reply with a call of one of these functions, as JSON:\n{listed}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def call_in(text: str, is_whole: bool) -> dict[str, Any] | None:
    """Returns the call that a constrained text holds, or None if it was cut off before its name."""
    if not (head := _CALL_HEAD.match(text)):
        return None
    arguments = text[head.end() : len(text) - is_whole]  # less the call's own closing brace
    function = {"name": json.loads(head[1]), "arguments": arguments}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
