"""From chat messages to text, and to the tokens of it that the assistant wrote."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import ArgumentError, MissingExtraError, require
from feedline.order.indices import Indices
from feedline.text.backends import Tokenizer, Tokens

ChatMessage: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[..., str]

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Two of the code points that Unicode keeps for a program's own use. They bracket a reply."""
_TODAY = datetime(2025, 1, 1)
"""With the real date, a resumed run would get other tokens, and so could ranks at midnight."""
_SAMPLES = ("a", " \xe9\n", "\u4e2d \u044f")
"""If their widths are their sizes in UTF-8, a text need not be tokenised to learn its width."""
_HAS_MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_BRACKET = re.compile(f"[{_OPEN}{_CLOSE}]")
_STAND_IN = f"{_OPEN}reply{_CLOSE}"
_REMEDY = "Mark the replies in the template with {% generation %}"
_REASONING = ("reasoning_content", "thinking", "reasoning")


class RenderedChat(NamedTuple):
    text: str
    cuts: Sequence[int] = ()
    """Where replies start and end in the text, in turn."""


class Chat:
    """A reply is what the template marks with `{% generation %}`. Without such markers, it is all
    that an assistant's message adds to its prompt, up to the token that ends the turn."""

    def __init__(
        self, templates: Mapping[str, str], variables: Mapping[str, Any], added: Sequence[str]
    ) -> None:
        self._templates, self._variables, self._added = templates, to_json_types(variables), added

    def check(self) -> None:
        for source in self._templates.values():
            try:
                _compile(source)
            except MissingExtraError:
                raise
            except Exception as error:
                raise ArgumentError(f"tokenize: the chat template is faulty: {error}") from error

    def render(self, cell: Sequence[Any], tools: Any, *, replies: bool) -> RenderedChat:
        messages = [_message(each) for each in cell]
        variables = {"tools": None, "documents": None, **self._variables}
        if tools:  # Parquet cannot hold schemas of many shapes, so data sets store them as JSON.
            variables["tools"] = (
                json.loads(tools) if isinstance(tools, str) else to_json_types(tools)
            )
        name = "tool_use" if variables["tools"] and "tool_use" in self._templates else "default"
        source = self._templates[name]

        def render(
            messages: list[ChatMessage], *, prompt: bool = False, marked: bool = False
        ) -> str:
            given = {**variables, "messages": messages, "add_generation_prompt": prompt}
            return str(_compile(source, marked).render(given))

        text = render(messages)
        if not replies:
            return RenderedChat(text)
        if _HAS_MARKERS.search(source):
            cuts = _brackets(render(messages, marked=True), text)
            if cuts is not None:
                return RenderedChat(text, cuts)
        return RenderedChat(text, self._find_replies(render, messages, text))

    def _find_replies(self, render: Render, messages: list[ChatMessage], text: str) -> list[int]:
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        cuts = None
        if all(_only_text(messages[turn]) for turn in turns):  # Then one rendering finds them all.
            bracketed = list(messages)
            for turn in turns:
                content = messages[turn]["content"]
                bracketed[turn] = {**messages[turn], "content": f"{_OPEN}{content}{_CLOSE}"}
            cuts = _brackets(render(bracketed), text)
        if cuts is None or len(cuts) != 2 * len(turns):
            cuts = [cut for turn in turns for cut in _one_reply(render, messages, turn, text)]
        cuts[1::2] = [self._end_of_turn(text, end) for end in cuts[1::2]]
        if any(earlier > later for earlier, later in pairwise(cuts)):
            raise ValueError(f"its replies cannot be told apart. {_REMEDY}")
        return cuts

    def _end_of_turn(self, text: str, end: int) -> int:
        """Past the added token that follows a reply, or else past the white space that does."""
        if any(text.endswith(token, 0, end) for token in self._enders):
            return end
        found = self._ending.match(text, end)
        return found.end() if found else end

    @cached_property
    def _enders(self) -> list[str]:
        """The added tokens that a template can write."""
        known = " ".join([*self._templates.values(), *map(str, self._variables.values())])
        tokens = [token for token in self._added if token.strip() and token in known]
        return sorted(tokens, key=len, reverse=True)

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, self._enders))})?")


def _message(given: Any) -> ChatMessage:
    if not isinstance(given, Mapping) or "role" not in given:
        raise ValueError(f'a message must be a dict with a "role", but one is {given!r:.60}')
    # Arrow gives every message the keys of all, and templates test whether a key is there.
    message = {key: to_json_types(value) for key, value in given.items() if value is not None}
    if reasoning := [message[key] for key in _REASONING if key in message]:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _only_text(message: ChatMessage) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def _brackets(marked: str, text: str) -> list[int] | None:
    """Where the brackets stand in `text`. None if they changed what the template wrote."""
    parts = _BRACKET.split(marked)
    in_turn = "".join(_BRACKET.findall(marked)) == (_OPEN + _CLOSE) * (len(parts) // 2)
    return list(accumulate(map(len, parts[:-1]))) if in_turn and "".join(parts) == text else None


def _one_reply(
    render: Render, messages: list[ChatMessage], turn: int, text: str
) -> tuple[int, int]:
    """Where a message of any kind lies in `text`, without the token that ends its turn.

    That is the stretch that changes when another message stands in for it. Rendering only the
    turns so far would not do: templates drop old reasoning, and move the system prompt.
    """
    stand_in = {"role": "assistant", "content": _STAND_IN}
    prompt = render(messages[:turn], prompt=True) if turn else ""
    lost = ValueError(f"message {turn} cannot be found in its text. {_REMEDY}")
    try:
        parts = render([*messages[:turn], stand_in, *messages[turn + 1 :]]).split(_STAND_IN)
    except ValueError:  # It may refuse the result of a tool that was never called.
        so_far = render(messages[: turn + 1]).rstrip()
        if not (text.startswith(so_far) and so_far.startswith(prompt)):
            raise lost from None
        return len(prompt), len(so_far)
    if len(parts) != 2:
        raise lost
    before, after = parts
    start = _shared_length(before, text)
    end = len(text) - _shared_length(after[::-1], text[start:][::-1])
    # What the template writes between the prompt and the content, the model must write too.
    prompted = turn and text.startswith(prompt) and len(prompt) < start
    return len(prompt) if prompted and prompt != render(messages[:turn]) else start, end


def _shared_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), len(other))


def in_replies(
    tokenizer: Tokenizer, chats: Sequence[RenderedChat], tokens: Tokens
) -> NDArray[np.bool_]:
    """For each token, whether any of it lies in a reply.

    Neither gigatoken nor tokenizers 1.0 gives offsets. So a cut is placed by the width of the
    tokens of the text before it, which does not depend on how that text happens to be merged.
    """
    in_bytes = _widths(tokenizer, list(_SAMPLES)).tolist() == _sizes(_SAMPLES)
    learnt = np.zeros(len(tokens.ids), bool)
    for (text, cuts), ids, first in zip(chats, tokens.documents(), tokens.edges(), strict=False):
        edges = np.append(0, np.cumsum(tokenizer.widths(ids)))
        parts = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
        places = np.cumsum(_sizes(parts) if in_bytes else _widths(tokenizer, parts))
        if places[-1] != edges[-1]:  # The tokenizer normalises, or puts a space before each text.
            places = _widths(tokenizer, [text[:cut] for cut in cuts])
        starts = np.searchsorted(edges, places[0 : len(cuts) : 2], "right") - 1
        ends = np.minimum(np.searchsorted(edges, places[1 : len(cuts) : 2]), len(ids))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            learnt[first + start : first + end] = True
    return learnt


def _sizes(texts: Sequence[str]) -> list[int]:
    return [len(text.encode()) for text in texts]


def _widths(tokenizer: Tokenizer, texts: list[str]) -> Indices:
    tokens = tokenizer.encode(pa.array(texts, pa.large_string()))
    return np.diff(np.append(0, np.cumsum(tokenizer.widths(tokens.ids)))[tokens.edges()])


@lru_cache(maxsize=32)
def _compile(source: str, marked: bool = False) -> Any:
    """The template, in a sandbox. If `marked`, it brackets its `{% generation %}` blocks."""
    require("jinja2", extra="chat", purpose="A chat template")
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return nodes.CallBlock(self.call_method("block"), [], [], body).set_lineno(line)

        def block(self, caller: Any) -> str:
            return f"{_OPEN}{caller()}{_CLOSE}" if marked else str(caller())

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def to_json_types(value: Any) -> Any:
    """The value as JSON types. A template is another's code, and gets no object with methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {to_json_types(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, np.generic):
        return to_json_types(value.item())
    return str.__str__(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
