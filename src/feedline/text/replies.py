"""From the replies in a chat's text to the tokens that are learnt."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.order.indices import Indices
from feedline.text.chat import Rendered
from feedline.text.encoders import Encoder, Tokens

_SAMPLES = ("a", " \xe9\n", "\u4e2d \u044f")
"""If their widths are their sizes in UTF-8, a text need not be tokenised to learn its width."""


def in_replies(encoder: Encoder, chats: Sequence[Rendered], tokens: Tokens) -> NDArray[np.bool_]:
    """For each token, whether any of it lies in a reply.

    Neither gigatoken nor tokenizers 1.0 gives offsets. So a cut is placed by the width of the
    tokens of the text before it, which does not depend on how that text happens to be merged.
    """
    in_bytes = _widths(encoder, list(_SAMPLES)).tolist() == _sizes(_SAMPLES)
    learnt = np.zeros(len(tokens.ids), bool)
    for (text, cuts), ids, first in zip(chats, tokens.documents(), tokens.edges(), strict=False):
        edges = np.append(0, np.cumsum(encoder.widths(ids)))
        parts = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
        places = np.cumsum(_sizes(parts) if in_bytes else _widths(encoder, parts))
        if places[-1] != edges[-1]:  # The tokenizer normalises, or puts a space before each text.
            places = _widths(encoder, [text[:cut] for cut in cuts])
        starts = np.searchsorted(edges, places[0 : len(cuts) : 2], "right") - 1
        ends = np.minimum(np.searchsorted(edges, places[1 : len(cuts) : 2]), len(ids))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            learnt[first + start : first + end] = True
    return learnt


def _sizes(texts: Sequence[str]) -> list[int]:
    return [len(text.encode()) for text in texts]


def _widths(encoder: Encoder, texts: list[str]) -> Indices:
    tokens = encoder.encode(pa.array(texts, pa.large_string()))
    return np.diff(np.append(0, np.cumsum(encoder.widths(tokens.ids)))[tokens.edges()])
