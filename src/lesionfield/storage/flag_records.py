"""Flags in `result.json`: each is stored as its sentence, its code and its parameters."""

from collections.abc import Mapping
from typing import Any

from lesionfield.errors import Message
from lesionfield.model.flags import Flag


def serialise_parameters(message: Message) -> dict[str, Any]:
    """Serialize the parameters of `message`. A nested message keeps its template for reformatting."""
    return {
        name: {"code": value.code, "template": value.template, "parameters": serialise_parameters(value)}
        if isinstance(value, Message)
        else value
        for name, value in message.parameters.items()
    }


def _parse_parameters(record: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: Message(value["code"], value["template"], **_parse_parameters(value["parameters"]))
        if isinstance(value, dict)
        else value
        for name, value in record.items()
    }


def parse_flag(code: str, parameters: dict[str, Any], sentence: str) -> Message:
    """Build the flag `code` from `parameters`, or from the stored `sentence` if its template has changed."""
    try:
        return Flag[code.upper().replace("-", "_")](**_parse_parameters(parameters))
    except KeyError, ValueError:
        return build_literal_message(code, sentence)


def build_literal_message(code: str, text: str) -> Message:
    """Return a message with `code` that always reads as `text`."""
    return Message(code, "{text}", text=text)
