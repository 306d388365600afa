"""From the replies in a chat's text to the tokens that are learnt."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.core.order import Indices
from feedline.steps.text.chat import Rendered
from feedline.steps.text.encoders import Encoder, Tokens


def in_replies(encoder: Encoder, chats: Sequence[Rendered], tokens: Tokens) -> NDArray[np.bool_]:
    """For each token, whether any of it lies in a reply.

    Neither gigatoken nor tokenizers 1.0 gives offsets. So a cut is placed by the width of the
    tokens of the text before it, which does not depend on how that text happens to be merged.
    """
    parts = [text[a:b] for text, cuts in chats for a, b in pairwise([0, *cuts, len(text)])]
    widths = _widths(encoder, parts)
    learnt = np.zeros(len(tokens.ids), bool)
    first_part = first_token = 0
    for (text, cuts), ids in zip(chats, tokens.documents(), strict=True):
        edges = np.append(0, np.cumsum(encoder.widths(ids)))
        places = np.cumsum(widths[first_part : first_part + len(cuts) + 1])
        if places[-1] != edges[-1]:  # The tokenizer puts a space before each text, say.
            places = _widths(encoder, [text[:cut] for cut in cuts])
        starts = np.searchsorted(edges, places[0 : len(cuts) : 2], "right") - 1
        ends = np.minimum(np.searchsorted(edges, places[1 : len(cuts) : 2]), len(ids))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            learnt[first_token + start : first_token + end] = True
        first_part, first_token = first_part + len(cuts) + 1, first_token + len(ids)
    return learnt


def _widths(encoder: Encoder, texts: list[str]) -> Indices:
    tokens = encoder.encode(pa.array(texts, pa.large_string()))
    return np.diff(np.append(0, np.cumsum(encoder.widths(tokens.ids)))[tokens.edges()])
