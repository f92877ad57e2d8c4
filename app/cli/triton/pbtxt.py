"""Reads and writes protobuf's text format without a schema, so that unknown settings can be reported by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf import text_encoding, text_format

_T = TypeVar("_T")
_CLOSING = {"{": "}", "<": ">"}


class Word(str):
    """A number, a boolean or an enum's value, which is written without quotes."""

    __slots__ = ()


@dataclass
class TextMessage:
    fields: dict[str, list[Any]] = field(default_factory=dict)
    """Each field's values, which are nested messages, `Word`s or quoted text."""

    def __contains__(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def add(self, name: str, *values: TextMessage | str | int) -> TextMessage:
        self.fields.setdefault(name, []).extend(Word(each) if isinstance(each, int) else each for each in values)
        return self

    def messages(self, name: str) -> list[TextMessage]:
        return self._all(name, TextMessage)

    def message(self, name: str) -> TextMessage:
        return self._one(name, self.messages(name), TextMessage())

    def text(self, name: str) -> str:
        return str(self._one(name, self._all(name, str), ""))

    def numbers(self, name: str) -> tuple[int, ...]:
        return tuple(text_format.ParseInteger(each, is_signed=True, is_long=True) for each in self._all(name, Word))

    def number(self, name: str) -> int:
        return self._one(name, list(self.numbers(name)), 0)

    def flag(self, name: str) -> bool:
        return name in self and text_format.ParseBool(self.text(name))

    def _all(self, name: str, kind: type) -> list[Any]:
        if not all(isinstance(each, kind) for each in self.fields.get(name, ())):
            raise ValueError(f"{name} has the wrong kind of value")
        return self.fields.get(name, [])

    @staticmethod
    def _one(name: str, values: list[_T], default: _T) -> _T:
        if len(values) > 1:
            raise ValueError(f"{name} is given twice")
        return values[0] if values else default


def parse(text: str) -> TextMessage:
    """Raises ValueError."""
    try:
        return _parse_message(text_format.Tokenizer(text.split("\n")), None)
    except (text_format.ParseError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _parse_message(tokens: Any, closing: str | None) -> TextMessage:
    message = TextMessage()
    while not (tokens.TryConsume(closing) if closing else tokens.AtEnd()):
        name = tokens.ConsumeIdentifier()
        tokens.TryConsume(":")
        if not tokens.TryConsume("["):
            message.add(name, _parse_value(tokens))
        else:
            while not tokens.TryConsume("]"):
                message.add(name, _parse_value(tokens))
                tokens.TryConsume(",")
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _parse_value(tokens: Any) -> TextMessage | str:
    token = tokens.token
    if token[:1] in ("'", '"'):
        return str(tokens.ConsumeString())
    if token not in _CLOSING and not token.lstrip("+-.")[:1].isalnum():
        raise tokens.ParseError("Expected a value.")
    tokens.NextToken()
    return _parse_message(tokens, _CLOSING[token]) if token in _CLOSING else Word(token)


def lines(message: TextMessage) -> Iterator[str]:
    for name, values in message.fields.items():
        if values and all(isinstance(each, Word) for each in values):
            is_list = len(values) > 1 or name in ("dims", "shape")
            yield f"{name}: [ {', '.join(values)} ]" if is_list else f"{name}: {values[0]}"
            continue
        for value in values:
            if isinstance(value, TextMessage):
                yield from (f"{name} {{", *(f"  {line}" for line in lines(value)), "}")
            else:
                yield f'{name}: "{text_encoding.CEscape(value.encode(errors="surrogateescape"), False)}"'
