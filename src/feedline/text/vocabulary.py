"""Follows tokenizers through a plan, to tell which one is behind each column of ids."""

from collections.abc import Collection
from typing import TypeAlias

from feedline.errors import listed, warn
from feedline.ops.columns import Rename
from feedline.plan.logical import Op
from feedline.plan.read import Read
from feedline.text.backends import Tokenizer
from feedline.text.pack import Pack
from feedline.text.tokenize import Tokenize, tokenize_steps

Tokenizers: TypeAlias = dict[str, list[Tokenizer]]


def tokenizers_of(op: Op) -> Tokenizers:
    """Find the tokenizers behind each column of ids or labels, one for each vocabulary.

    A column is left out if the plan does not show where its ids come from, as with stored ids.
    """
    found: Tokenizers = {}
    if isinstance(op, Read):  # A cache remembers those of the pipeline that made it.
        found = dict(getattr(op.source, "tokenizers", {}))
    for each in op.inputs.values():
        for name, tokenizers in tokenizers_of(each).items():
            found[name] = _distinct([*found.get(name, ()), *tokenizers])
    for step in op.transforms:
        if isinstance(step, Tokenize):
            found |= {name: [step.tokenizer] for name in step.token_columns({})}
        elif isinstance(step, Rename):
            found = dict(zip(step.columns(tuple(found)) or (), found.values(), strict=True))
    if isinstance(op, Pack) and "input_ids" in found:
        return {**_among(found, op.properties.schema.tokens), "labels": found["input_ids"]}
    return found if op.columns is None else _among(found, op.columns)


def warn_if_vocabularies_differ(op: Op) -> None:
    """Warn if one column holds the ids of several vocabularies, unless `pack` has said so."""
    if any(isinstance(each, Pack) and _mixed(each.input) for each in op.walk()):
        return
    if mixed := _mixed(op):
        name, tokenizers = mixed
        warn(
            f"The column {name!r} holds ids of different vocabularies, from "
            f"{listed(each.name for each in tokenizers)}, so one id stands for different tokens. "
            "Give every source the same tokenizer."
        )


def explain_eos(op: Op) -> list[str]:
    """Write a sentence for each way in which the plan ends its documents."""
    return list(dict.fromkeys(step.describe_eos() for step in tokenize_steps(op)))


def _mixed(op: Op) -> tuple[str, list[Tokenizer]] | None:
    return next((item for item in tokenizers_of(op).items() if len(item[1]) > 1), None)


def _among(found: Tokenizers, names: Collection[str]) -> Tokenizers:
    return {name: each for name, each in found.items() if name in names}


def _distinct(tokenizers: list[Tokenizer]) -> list[Tokenizer]:
    kept: list[Tokenizer] = []
    for tokenizer in tokenizers:
        if not any(tokenizer.same_vocabulary(each) for each in kept):
            kept.append(tokenizer)
    return kept
