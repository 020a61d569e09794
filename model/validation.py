"""Pydantic's reasons for refusing a value, as messages that can be translated."""

from typing import TYPE_CHECKING

from mpu_compat.messages import Message

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


def reason_for(fault: "ErrorDetails") -> str:
    """Returns one sentence. Errors that no form on the page can cause keep pydantic's text."""
    limits = fault.get("ctx", {})
    match fault["type"]:
        case "less_than_equal":
            return Message("It must be less than or equal to {}.", _plain(limits["le"]))
        case "greater_than_equal":
            return Message("It must be greater than or equal to {}.", _plain(limits["ge"]))
        case "less_than":
            return Message("It must be less than {}.", _plain(limits["lt"]))
        case "greater_than":
            return Message("It must be greater than {}.", _plain(limits["gt"]))
        case "int_type" | "int_parsing" | "int_from_float":
            return Message("It must be a valid integer.")
        case "int_parsing_size":
            return Message("It must be a smaller integer.")
        case "float_type" | "float_parsing":
            return Message("It must be a valid number.")
        case "finite_number":
            return Message("It must be a finite number.")
        case "too_long":
            return Message("It may have at most {:item|items}.", limits["max_length"])
        case "string_too_long":
            return Message("It may have at most {:character|characters}.", limits["max_length"])
    return fault["msg"].removeprefix("Value error, ") + "."


def _plain(limit: float) -> float:
    """A whole number is shown without a decimal point."""
    return int(limit) if limit == int(limit) else limit
