"""What `stats()` says that each source of a mix has delivered."""

import json
from collections import Counter
from itertools import islice

import pytest
from contract import TINY, check_contract, cut_by
from data import by_bytes, documents, ids_of, numbers, small, stored

import feedline as fl

LETTERS = fl.source([{"text": "ab"[n % 4 > 0] * (1 + n % 9)} for n in range(80)])


def letter(name):
    """The sources share their origins, so those cannot tell them apart."""
    return LETTERS.filter(lambda row: row["text"][0] == name).shuffle()


def tokenized(pipeline):
    return pipeline.tokenize("bytes", eos=False)


def mixed(step=lambda source: source, **options):
    return fl.sample({name: step(letter(name)) for name in "ab"}, [1, 2], **options)


TOKENS = {
    "pack": lambda **o: tokenized(mixed(**o)).pack(16),
    "whole": lambda **o: tokenized(mixed(**o)).pack(16, mode="whole"),
    "shuffle, pack": lambda **o: tokenized(mixed(**o).shuffle(12).filter(bool)).pack(16),
    "on disk": lambda **o: tokenized(mixed(**o).shuffle("1KB")).pack(16),
    "by tokens": lambda **o: mixed(tokenized, unit="tokens", **o),
    "by tokens, pack": lambda **o: mixed(tokenized, unit="tokens", **o).pack(16),
    "packed sources": lambda **o: mixed(lambda s: tokenized(s).pack(5, pad_id=ord("?")), **o),
}
ENDINGS = {
    "never": lambda build: build(until="never"),
    "epochs": lambda build: build(),
    "repeat": lambda build: build(until="shortest").repeat(),
    "take": lambda build: build(until="never").take(13),
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", TOKENS)
def test_tokens_are_those_of_the_batches_at_each_step_and_across_resumes(kind, ending):
    pipeline = by_bytes(ENDINGS[ending](TOKENS[kind]), disk_part_bytes=500, window_bytes=2000)
    seen, state = Counter(), None
    for batch_size, steps in ((3, 1), (2, 17), (4, 24)):
        loader = fl.Loader(pipeline, batch_size, workers=0, collate=list)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        for batch in islice((batch for _ in range(steps) for batch in loader), steps):
            rows = [Counter(map(chr, row["input_ids"])) for row in batch]
            for row in rows:  # The padding of a packed source's last row counts as its own.
                row[min("ab", key=lambda name: -row[name])] += row["?"]
            seen += sum(rows, Counter())
            found = loader.stats().sources
            assert {name: found[name].tokens for name in "ab"} == {n: seen[n] for n in "ab"}
        state = loader.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dicts", "jsonl"])
@pytest.mark.parametrize("inner", [lambda s: s, lambda s: s.repeat(), lambda s: s.repeat(2)])
def test_rows_and_passes_are_exact_on_every_rank_and_right_after_a_load(kind, inner, tmp_path):
    sizes = {"long": 50, "short": 7}
    sources = {
        name: inner(stored(kind, documents(size, 100 * n), tmp_path / name).shuffle())
        for n, (name, size) in enumerate(sizes.items())
    }
    mix = fl.sample(sources | {"unused": numbers(5)}, [1, 1, 0], until="never")
    ranks = [fl.Loader(mix, 10, rank=rank, world_size=2, workers=0) for rank in range(2)]
    seen = Counter()
    for batches in islice(zip(*ranks, strict=True), 60):
        seen.update("long" if n < 100 else "short" for n in ids_of(batches))
        wanted = {name: (seen[name], None, seen[name] // size) for name, size in sizes.items()}
        assert (
            ranks[0].stats().sources == ranks[1].stats().sources == wanted | {"unused": (0, 0, 0)}
        )
    loaded, sought = fl.Loader(mix, 3), fl.Loader(mix, 3)
    loaded.load_state_dict(ranks[0].state_dict())
    sought.seek(row=1200)
    assert loaded.stats().sources == sought.stats().sources == ranks[0].stats().sources
    assert f"Delivered of short: {seen['short']} rows, " in str(loaded.stats())
    assert loaded.stats().as_dict()["sources/long/passes"] == seen["long"] // 50


@pytest.mark.slow
@pytest.mark.parametrize("until", ["longest", "shortest", "once"])
def test_a_seek_into_a_later_pass_finds_the_same_totals(until):
    mix = small(fl.sample([numbers(11).shuffle(), numbers(4, 100)], [2, 1], until=until))
    with cut_by(TINY):
        check_contract(mix.repeat(3), resumes=20)
    check_contract(mix.shuffle(5).take(7).repeat(), limit=30)


def test_a_source_that_has_left_the_mix_keeps_its_totals():
    first = fl.Loader(tokenized(mixed(until="never")).pack(16), 4)
    list(islice(first, 5))
    second = fl.Loader(tokenized(fl.sample({"b": letter("b")}, [1], until="never")).pack(16), 4)
    second.load_state_dict(first.state_dict())
    list(islice(second, 5))
    before, after = first.stats().sources, second.stats().sources
    assert after["a"] == before["a"]
    assert after["b"].tokens == before["b"].tokens + 5 * 4 * 16


@pytest.mark.slow
def test_with_lanes_each_rank_counts_its_own():
    pipeline = tokenized(mixed(until="never")).pack(16)
    ranks = [fl.Loader(pipeline, 2, rank=rank, world_size=2, lanes=4) for rank in range(2)]
    for loader in ranks:
        seen = Counter(chr(n) for batch in islice(loader, 9) for n in batch["input_ids"].ravel())
        assert {name: total.tokens for name, total in loader.stats().sources.items()} == seen


def test_an_epoch_that_set_epoch_cuts_short_still_counts():
    loader = fl.Loader(mixed(), 5)
    for epoch in range(3):
        loader.set_epoch(epoch)
        list(islice(loader, 2))
    assert sum(total.rows for total in loader.stats().sources.values()) == 30


def test_tokens_are_unknown_where_a_function_has_joined_rows():
    loader = fl.Loader(
        tokenized(mixed().map_batches(lambda batch: batch, batch_rows=8)).pack(16), 4
    )
    next(iter(loader))
    assert [total.tokens for total in loader.stats().sources.values()] == [None, None]


def test_without_a_mix_there_are_none():
    loader = fl.Loader(fl.concat([mixed(), numbers(3)]), 4)
    next(iter(loader))
    assert loader.stats().sources == {}
