"""The items of the arrays in one large JSON object, one at a time, and where each lies.

The bytes are decoded as Latin-1, so that an index into the text is an offset in the file. That
garbles only strings, and a value that has any outside ASCII is parsed again from its bytes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from feedline.errors import DataError
from feedline.io.formats.base import Options
from feedline.io.formats.encoding import TextStream
from feedline.io.formats.json_parsing import parse_value
from feedline.io.formats.records import lines_at

_READ_BYTES = 4 << 20
_AHEAD = 1 << 10
"""This many bytes are held past a value's start, since a number that is cut off would parse."""
_NEXT = re.compile(r"[ \t\r\n]*(.?)", re.DOTALL)
_DECODER = json.JSONDecoder()


class JsonItem(NamedTuple):
    value: Any
    start: int
    stop: int


class JsonMembers:
    """Walks through the keys of a JSON object.

    Iterating gives each key. Call `items` to read its value, or else that is passed over.
    """

    def __init__(self, stream: TextStream, options: Options, copy: bytearray | None) -> None:
        """All bytes read are added to any `copy`. For a stream in mid-file, call `further`."""
        self._stream, self._options, self._copy = stream, options, copy
        self._text, self._start, self._at, self._ended = "", stream.offset, 0, False
        self._read()
        self._at = 0 if self._start else stream.first

    def __iter__(self) -> Iterator[str]:
        return self._keys(self._separated("{}"))

    def further(self) -> Iterator[str]:
        """The remaining keys, if the stream was at the end of a key's value."""
        return self._keys(iter(lambda: self._expect(",}"), "}"))

    def array_start(self) -> int | None:
        """The offset after the opening bracket, if the current key's value is an array."""
        return self._start + self._at + 1 if self._next() == "[" else None

    def _keys(self, entries: Iterator[object]) -> Iterator[str]:
        for _ in entries:
            if self._next() != '"':
                raise self._broken("a key was expected")
            key = self._value().value
            self._expect(":")
            before = self._start + self._at
            yield key
            if self._start + self._at == before:
                self._pass_over()
        if self._next():
            raise self._broken("something follows the object's closing brace")

    def items(self) -> Iterator[JsonItem]:
        """The items of the array that is the current key's value. Null stands for an empty one."""
        if self._next() == "n":
            self._value()
        else:
            yield from (self._flat_object() or self._value() for _ in self._separated("[]"))

    def _pass_over(self) -> None:
        if self._next() != "[":
            self._value()
            return
        for _ in self.items():
            pass

    def _separated(self, brackets: str) -> Iterator[None]:
        """Yield once at the start of each entry between the brackets."""
        self._expect(brackets[0])
        if self._next() == brackets[1]:
            self._at += 1
            return
        yield
        while self._expect(f",{brackets[1]}") == ",":
            yield

    def _flat_object(self) -> JsonItem | None:
        """Parse an object that holds no other with orjson, or return None.

        orjson is three times as fast, but must be told where the value ends.
        """
        if self._next() != "{":
            return None
        start, stop = self._at, self._text.find("}", self._at) + 1
        try:
            value = orjson.loads(self._text[start:stop].encode("latin-1"))
        except orjson.JSONDecodeError:
            return None
        # It silently makes floats of very large integers, which ids may be.
        if any(type(each) is float and abs(each) >= 2.0**63 for each in value.values()):
            return None
        self._at = stop
        return JsonItem(value, self._start + start, self._start + stop)

    def _value(self) -> JsonItem:
        self._next()
        while True:
            try:
                value, stop = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                at_end = error.pos >= len(self._text) - _AHEAD or "Unterminated" in error.msg
                if self._ended or not at_end:
                    self._at = error.pos
                    raise self._broken(error.msg.removesuffix(" at")) from error
                self._read()
            except (RecursionError, ValueError) as error:
                raise self._broken(str(error)) from error
        if not (text := self._text[self._at : stop]).isascii():
            try:
                value = parse_value(text.encode("latin-1"), self._options.max_depth)
            except ValueError as error:
                raise DataError(f"{self._where()}: {error}.") from error
        start, self._at = self._at, stop
        return JsonItem(value, self._start + start, self._start + stop)

    def _expect(self, marks: str) -> str:
        if not (mark := self._next()) or mark not in marks:
            raise self._broken(f"{' or '.join(map(repr, marks))} was expected")
        self._at += 1
        return mark

    def _next(self) -> str:
        """Move to the next letter that is no space, and give it. Empty at the end."""
        while True:
            found = _NEXT.match(self._text, self._at)
            assert found is not None
            self._at = found.start(1)
            if self._ended or len(self._text) - self._at > _AHEAD:
                return found[1]
            self._read()

    def _read(self) -> None:
        held, limit = self._text[self._at :], self._options.max_record_bytes
        if len(held) > max(limit, _AHEAD):
            raise DataError(
                f"{self._where()}: a record is longer than max_record_bytes={limit:,}. Raise that "
                "limit, unless the file has a quote that is never closed."
            )
        data = self._stream.read(max(_READ_BYTES, _AHEAD, len(held)))
        if self._copy is not None:
            self._copy += data
        self._text, self._ended = held + data.decode("latin-1"), not data
        self._start, self._at = self._start + self._at, 0

    def _where(self) -> str:
        file, offset = self._stream.file, self._start + self._at
        line = next(lines_at(file, [offset], self._options))
        return f"read: {file.path}, line {line}, byte {offset:,}"

    def _broken(self, problem: str) -> DataError:
        if self._ended and not self._text[self._at :].strip():
            problem = "it is cut short"
        return DataError(f"{self._where()}: not one valid JSON object ({problem}).")
