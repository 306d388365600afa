"""What happens to files on disks, in downloads and in faulty writers."""

import re
import struct
from typing import NamedTuple

_SECTORS = (512, 1024, 4096)


class Field(NamedTuple):
    """A count, a size or an offset. `form` is "little" or "big", or the base of its digits."""

    start: int
    stop: int
    form: str | int


def binary(pattern, layout):
    """Finds the integers of a `struct` layout, wherever a match of `pattern` starts."""

    def find(data):
        for match in re.finditer(pattern, data, re.DOTALL):
            at = match.start()
            for count, code in re.findall(r"(\d*)(\w)", layout):
                width = struct.calcsize(f"<{code}")
                for _ in range(int(count or 1)):
                    if code != "x" and at + width <= len(data):
                        yield Field(at, at + width, "big" if layout[0] == ">" else "little")
                    at += width

    return find


def digits(pattern, base=10):
    """Finds numbers in text: the first group of each match of `pattern`."""
    return lambda data: (Field(*m.span(1), base) for m in re.finditer(pattern, data, re.DOTALL))


def damaged(data, fields, seal, rng):
    """The file after one accident, and that in words. Half of them strike near a field."""
    at = rng.randrange(len(data))
    if fields and rng.random() < 0.5:
        at = min(len(data) - 1, max(0, rng.choice(fields).start + rng.randrange(-4, 40)))
    size = rng.choice([1, 2, 4, 8, 30, 200])
    if rng.random() < 0.4:
        size = rng.choice(_SECTORS)
        at -= at % 512
    before, stretch, after = data[:at], data[at : at + size], data[at + size :]
    kind = rng.choice(["cut", "flip", "flip", "zero", "unfinished", "repeat", "lose", "noise"])
    if fields and rng.random() < 0.3:
        data, what = _with_wrong_number(data, rng.choice(fields), rng)
        return seal(data), what
    if kind == "flip":
        bit = rng.randrange(8)
        return before + bytes([data[at] ^ 1 << bit]) + data[at + 1 :], f"bit {bit} of byte {at}"
    if kind == "cut":
        return before, f"cut at {at}"
    if kind == "unfinished":  # A download that had reserved its room.
        return before.ljust(len(data), b"\0"), f"zeros from {at} on"
    instead = {
        "zero": bytes(len(stretch)),
        "repeat": 2 * stretch,
        "lose": b"",
        "noise": rng.randbytes(len(stretch)),
    }
    return before + instead[kind] + after, f"{kind} {len(stretch)} bytes at {at}"


def _with_wrong_number(data, field, rng):
    start, stop, form = field
    stored, width = data[start:stop], stop - start
    old = int(stored, form) if isinstance(form, int) else int.from_bytes(stored, form)
    limit = {8: 8**width, 10: 1 << 64}.get(form, 256**width)
    near = [old - 1, old + 1, old // 2, 2 * old, old + 512, len(data), 0, 1]
    far = [limit - 1, limit - 2, limit // 2, limit // 2 - 1, 1 << rng.randrange(limit.bit_length())]
    new = rng.choice(near + far) % limit
    if isinstance(form, int):
        written = format(new, f"0{width}{'o' if form == 8 else 'd'}").encode()
    else:
        written = new.to_bytes(width, form)
    return data[:start] + written + data[stop:], f"{new} for {old} at {start}"
