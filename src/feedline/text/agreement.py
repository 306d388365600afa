"""Finding out where the fast back end gives the reference's ids."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.order.indices import Indices

PROBE = (
    "",
    " ",
    "Hello, world! It's 3.14159 o'clock; they'LL say I'M right, 1234567 times.",
    "  two leading,   three inner and two trailing  ",
    "tabs\tand\r\nline\n\n\nbreaks \n \x0b\x0c\x1c\x85\u2028\u2029 end\n",
    "def f(x):\n        return {'k': x ** -1}  # ====>>> /* */ \\n",
    "caf\xe9 cafe\u0301 \u212b \ufb01 \u2460 \uff21\uff42 \u0130\u0131 \xdf \u1e9e \u01c5 x\xb2",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b \ud55c\uae00 \u1112\u1161\u11ab",
    "\u0645\u0631\u062d\u0628\u0627 \u0661\u0662\u0663 \u05e9\u05c1\u05dc \u041f\u0440\u0438 \xbd",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u03a3\u03bf\u03c2",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f \U0001d518",
    "\x00\x01\x04\x7f \xa0\xad\u180e\u2003\u200b\u202e\u3000\ufeff\ufffd\ue000 \u2581\u0120",
    "\U00020000\U0010ffff",
    "a" * 300 + " " + "9" * 40 + " " * 70 + "!" * 70,
)
"""A tokenizer for which the back ends differ on any of these runs on the reference alone."""

_UNTRIED, _AGREED, _DISPUTED = range(3)


def probe_of_added(tokens: Sequence[str]) -> list[str]:
    return [f"a {token} b{token}{token}\n{token[:-1]}" for token in tokens[:256]]


class Characters:
    """The characters on which the back ends agree. Each is tried when it is first met.

    They are built with different releases of Unicode, so a recent letter can be a letter to one
    and unassigned to the other, and then they split the words around it differently.
    """

    def __init__(self, agree: Callable[[list[str]], list[bool]]) -> None:
        self._agree = agree
        self._verdicts = np.zeros(0x110000, np.uint8)

    def disputed(self, utf8: NDArray[np.uint8], edges: Indices) -> list[int]:
        """The texts, laid end to end in `utf8`, that hold a character on which they differ."""
        beyond_ascii = utf8[utf8 >= 0x80].tobytes()
        points = np.frombuffer(beyond_ascii.decode().encode("utf-32-le"), np.uint32)
        verdicts = self._verdicts[points]
        if (verdicts == _AGREED).all():
            return []
        if len(new := np.unique(points[verdicts == _UNTRIED])):
            agreed = self._agree([_in_context(chr(point)) for point in new.tolist()])
            self._verdicts[new] = np.where(agreed, _AGREED, _DISPUTED)
        places = np.flatnonzero(utf8 >= 0xC0)[self._verdicts[points] == _DISPUTED]
        texts: list[int] = np.unique(np.searchsorted(edges, places, "right") - 1).tolist()
        return texts


def _in_context(character: str) -> str:
    """A text whose ids show whether it counts as a letter, a digit, a space or a mark."""
    return f"a{character}'s {character}123{character} e\u0301{character}\u0323{character}!\n"
