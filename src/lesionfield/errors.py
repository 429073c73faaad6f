"""Flags and errors: a stable code, parameters and a template that each interface formats.

A template uses `str.format` fields. It refers to an option by its Python keyword in angle brackets, and
each interface renders that in its own syntax:

>>> message = Message("no-suv", "{image} has no units. Give <pet_units=suv>.", image="The PET")
>>> message
'The PET has no units. Give pet_units="suv".'
>>> message.format_for(COMMAND_FORMATTER)
'The PET has no units. Give --pet-units suv.'
"""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

_OPTION = re.compile(r"<([a-z_]+)(?:=([^<>\s]+))?>")
_SENTENCE_END = re.compile(r"(?<=[.?]) ")


@dataclass(frozen=True)
class MessageFormatter:
    """The message format of one interface.

    Attributes:
        format_option: Renders an option from its keyword and its value, which may be empty. It returns None
            if the interface lacks the option; the sentence that refers to it is then omitted.
        templates: Replacement templates, by message code.
    """

    format_option: Callable[[str, str], str | None]
    templates: Mapping[str, str] = field(default_factory=dict)


def _format_keyword(name: str, value: str) -> str:
    is_literal = value in ("", "True", "False") or value.replace(".", "").isdigit()
    return f"{name}={value}" if is_literal else f'{name}="{value}"'


def _format_command_option(name: str, value: str) -> str:
    if name == "coordinates":
        return f"--{value}"
    option = {"settings": "set"}.get(name, name.replace("_", "-"))
    return f"--{option}" if value in ("", "True") else f"--{option} {value}"


PYTHON_FORMATTER = MessageFormatter(_format_keyword)
COMMAND_FORMATTER = MessageFormatter(_format_command_option)
"""Also used for files and reports, whichever interface wrote them."""


class Message(str):
    """A string formatted for Python callers, which retains its code, template and parameters.

    The template is always program text. User text goes in parameters, which are never interpreted.
    A parameter may be another `Message` or a `Refusal`, which is formatted for the same interface.
    """

    code: str
    template: str
    parameters: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **parameters: Any) -> Message:
        self = super().__new__(cls, _render_template(template, parameters, PYTHON_FORMATTER))
        self.code, self.template, self.parameters = code, template, parameters
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Message, self.code, self.template, **self.parameters), ()

    def format_for(self, formatter: MessageFormatter) -> str:
        """Return the text as rendered by `formatter`."""
        return _render_template(formatter.templates.get(self.code, self.template), self.parameters, formatter)

    def remove_options(self, names: Container[str]) -> Message:
        """Return this message without the sentences that refer to an option in `names`, at any depth."""
        nested = {
            name: (value.message if isinstance(value, Refusal) else value).remove_options(names)
            for name, value in self.parameters.items()
            if isinstance(value, Message | Refusal)
        }
        sentences = (
            sentence
            for sentence in _SENTENCE_END.split(self.template)
            if not any(name in names for name, _ in _OPTION.findall(sentence))
            and all(message for name, message in nested.items() if f"{{{name}}}" in sentence)
        )
        return Message(self.code, " ".join(sentences), **self.parameters | nested)


def _render_template(template: str, parameters: Mapping[str, Any], formatter: MessageFormatter) -> str:
    values = {
        name: value.format_for(formatter) if isinstance(value, Message | Refusal) else value
        for name, value in parameters.items()
    }
    sentences = (
        _OPTION.sub(lambda marker: formatter.format_option(*marker.groups("")) or "", sentence)
        for sentence in _SENTENCE_END.split(template)
        if all(formatter.format_option(*marker) for marker in _OPTION.findall(sentence))
    )
    return " ".join(sentences).format_map(values)


class Refusal(ValueError):
    """The input cannot give a trustworthy result. The message states the cause and the remedy.

    Attributes:
        code: A stable identifier of the cause, such as "outside-image". It is independent of the text.
        parameters: The values that the message quotes, by name.
    """

    def __init__(self, code: str, template: str, /, **parameters: Any) -> None:
        self.message = Message(code, template, **parameters)
        self.code, self.parameters = code, parameters

    def __str__(self) -> str:
        return str(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__new__, (type(self),), vars(self)

    def format_for(self, formatter: MessageFormatter) -> str:
        """Return the message as rendered by `formatter`."""
        return self.message.format_for(formatter)
