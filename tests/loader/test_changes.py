"""`load_state_dict(strict=False)`: going on after a longer pack, a new filter or added files."""

import gzip
import json
import os
import re
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data import by_bytes, documents, ids, ids_of, numbers, small

import feedline as fl


def resumed(before, after, steps, batch_size=5, **options):
    """The batches so far, a loader that goes on, and how many rows its warning puts at risk."""
    first, second = (fl.Loader(p, batch_size, workers=0, **options) for p in (before, after))
    seen = list(islice(first, steps))
    with pytest.warns(fl.FeedlineWarning, match="Each source goes on where it was") as caught:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())), strict=False)
    bound = re.findall(r"([\d,]+) rows? of ", str(caught[0].message))
    assert bound or "No row repeats or is missed" in str(caught[0].message)
    return seen, second, sum(int(rows.replace(",", "")) for rows in bound)


def errors(seen, wanted):
    """The more of the rows that repeat and the rows that are missed."""
    return max((Counter(seen) - Counter(set(seen))).total(), len(set(wanted) - set(seen)))


def tokens(first, count=150):
    rows = [
        {"input_ids": list(range(n, n + 1 + n % 7))} for n in range(first, first + 10 * count, 10)
    ]
    return fl.source(rows).shuffle(20)


def flat(batches):
    return [int(n) for batch in batches for n in batch["input_ids"].ravel() if n]


PACKS = {
    "alone": lambda n: tokens(10).pack(n),
    "after a mix": lambda n: fl.sample([tokens(10), tokens(5000)], [1, 2], until="once").pack(n),
    "by tokens": lambda n: fl.sample(
        [tokens(10), tokens(5000)], [1, 2], until="once", unit="tokens"
    ).pack(n),
    "whole": lambda n: tokens(10).pack(n, mode="whole"),
    "shuffled": lambda n: tokens(10).pack(n).shuffle(6),
    "in a mix": lambda n: fl.sample(
        [tokens(10).pack(n), tokens(5000).pack(n)], [1, 2], until="once"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 6, 13, 34])
@pytest.mark.parametrize("kind", PACKS)
def test_a_longer_pack_goes_on_within_its_bound(kind, steps):
    before, after = (small(PACKS[kind](length)) for length in (8, 20))
    seen, rest, bound = resumed(before, after, steps, 2)
    later = list(rest)
    assert later[0]["input_ids"].shape == (2, 20)
    assert errors(flat(seen + later), flat(fl.Loader(before, 9))) <= bound * 20
    assert bound == 0 if kind in ("alone", "after a mix", "by tokens") else 0 < bound <= 11


@pytest.mark.parametrize("steps", [6, 11, 17, 24])
def test_long_documents_may_be_split_at_another_length(steps):
    rows = [{"input_ids": list(range(n, n + 200))} for n in range(1, 1000, 200)]
    before, after = (
        small(fl.source(rows).pack(n, mode="whole", too_long="split")) for n in (8, 16)
    )
    seen, rest, bound = resumed(before, after, steps, 1)
    assert errors(flat([*seen, *rest]), range(1, 1001)) <= bound * 16 <= 400


def even(pipeline):
    return pipeline.filter(lambda row: row["id"] % 2 == 0)


FILTERS = {
    "at the end": (lambda f: f(numbers(200).shuffle(30)), 0),
    "beside another": (lambda f: f(numbers(200).shuffle(30).filter(bool)).shuffle(9), 9),
    "before a shuffle": (lambda f: f(numbers(200)).shuffle(30), 30),
    "in a mix": (lambda f: fl.sample([f(numbers(90)), numbers(110, 90)], [1, 1], until="once"), 10),
    "in concat": (lambda f: fl.concat([numbers(20), f(numbers(180, 20))]).repeat(1), 0),
}


@pytest.mark.parametrize("steps", [1, 7, 29, 35])
@pytest.mark.parametrize("kind", FILTERS)
def test_a_filter_may_come_or_go_within_its_bound(kind, steps):
    build, most = FILTERS[kind]
    without, with_it = small(build(lambda p: p)), small(build(even))
    for before, after, done in ((without, with_it, steps), (with_it, without, steps // 2 + 1)):
        seen, rest, bound = resumed(before, after, done)
        later = ids_of(rest)
        assert set(later) <= set(ids(after))
        assert errors(ids_of(seen) + later, ids(with_it)) <= bound <= most


def test_a_filter_beside_another_needs_no_option_but_says_what_is_at_risk():
    before, after = (small(FILTERS["beside another"][0](f)) for f in (lambda p: p, even))
    first = fl.Loader(before, 5)
    next(iter(first))
    with pytest.warns(fl.FeedlineWarning, match=r"a filter is new.*Up to 4 rows of shuffle\(9\)"):
        fl.Loader(after, 5).load_state_dict(first.state_dict())


def write(folder, kind, *names):
    for name in names:
        rows, path = documents(40, 100 * int(name[-1])), folder / f"{name}.{kind}"
        path.parent.mkdir(exist_ok=True)
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
        else:
            path.write_bytes(gzip.compress(text) if kind.endswith("gz") else text)
        os.utime(path, (0, 2e9 + len(list(folder.rglob("*")))))
    return fl.read(folder)


ADDED = {
    "last": (["1", "2", "3"], ["4", "5"]),
    "first": (["2", "3", "4"], ["1"]),
    "here and there": (["1", "3", "5"], ["2", "4", "6"]),
    "in a new folder": (["old/1", "old/2", "old/3"], ["new/4"]),
}
ORDERS = {
    "unshuffled": lambda source: source,
    "one window": lambda source: source.shuffle(),
    "order 1": lambda source: small(source.filter(bool).shuffle(16)),
    "order 2": lambda source: by_bytes(source.shuffle(16).map(dict).shuffle(5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("added", ADDED)
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_added_files_follow_the_rest_and_no_row_repeats_or_is_missed(kind, added, order, tmp_path):
    before, after = (ORDERS[order](write(tmp_path, kind, *names)) for names in ADDED[added])
    seen, rest, bound = resumed(before, after, 9)
    assert bound == 0
    for _ in range(2):  # A plain resume goes on from within the former files, and the added ones.
        seen += islice(rest, 10)
        state, rest = rest.state_dict(), fl.Loader(after, 5, workers=0)
        rest.load_state_dict(json.loads(json.dumps(state)))
    (origin,), *_ = rest.origin(row=rest.row)
    assert 100 * int(os.path.basename(origin.file)[0]) + origin.row == rest.peek()["id"][0]
    assert sorted(ids_of(seen) + ids_of(rest)) == sorted(ids(after))
    fresh = fl.Loader(after, 5, workers=0)
    fresh.set_epoch(1)
    assert ids_of(rest) == ids_of(fresh)


def test_a_mix_that_has_seen_a_source_whole_says_that_added_files_may_wait(tmp_path):
    before, after = (
        small(fl.sample({"web": write(tmp_path, "jsonl", name), "n": numbers(90)}, [1, 1]))
        for name in "12"
    )
    first = fl.Loader(before, 100)
    next(iter(first))
    with pytest.warns(fl.FeedlineWarning, match="has seen 'web' whole, so added files may wait"):
        fl.Loader(after, 5).load_state_dict(first.state_dict(), strict=False)


def test_files_may_be_added_again_and_with_a_filter(tmp_path):
    first, second, third = (write(tmp_path, "jsonl", *names) for names in ("123", "4", "05"))
    seen, rest, _ = resumed(first.shuffle(), second.shuffle(), 4)
    seen += islice(rest, 3)
    last = fl.Loader(even(third.shuffle()), 5)
    with pytest.warns(fl.FeedlineWarning, match="2 added files follow the rest"):
        last.load_state_dict(rest.state_dict(), strict=False)
    assert sorted(n for n in ids_of(seen) + ids_of(last) if n % 2 == 0) == sorted(ids(even(third)))


@pytest.mark.parametrize("shuffle", [lambda source: source, lambda source: source.shuffle(12)])
def test_lanes_go_on_after_added_files(shuffle, tmp_path):
    before, after = (shuffle(write(tmp_path, "parquet", *n)).repeat() for n in ("123", "45"))
    seen, rest, _ = resumed(before, after, 6, 4, lanes=4)
    assert sorted(ids_of(seen) + ids_of(islice(rest, 44))) == ids(fl.read(tmp_path))


def test_added_images_get_the_labels_of_the_whole_tree(tmp_path):
    def tree(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(b"")
        return fl.read(tmp_path).shuffle()

    before = tree(*(f"{kind}/{n}.jpg" for kind in "ac" for n in range(9)))
    after = tree("b/0.jpg", "b/1.jpg")
    seen, rest, _ = resumed(before, after, 1)
    origins = [origin.file for (origin,) in rest.origin(1)]
    later = list(rest)
    assert origins == later[0]["path"]
    assert sorted(path for batch in seen + later for path in batch["path"]) == sorted(
        map(str, tmp_path.rglob("*.jpg"))
    )
    pairs = {pair for b in later for pair in zip(b["folder"], b["label"].tolist(), strict=True)}
    assert pairs == {("a", 0), ("b", 1), ("c", 2)}


@pytest.mark.parametrize("steps", [3, 4])
def test_under_shortest_sources_carry_on_into_the_next_epoch(steps):
    before, after = (
        small(fl.sample([step(numbers(500, 100)), numbers(10)], [1, 1], until="shortest"))
        for step in (lambda source: source, lambda source: source.filter(bool))
    )
    seen, rest, _ = resumed(before, after, steps)
    large = [n for n in ids_of(seen) + ids_of(rest) + ids_of(rest) if n >= 100]
    assert large == list(range(100, 100 + len(large)))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (numbers(50).shuffle(9), r"shuffle\(8\) stood where shuffle\(9\) is now"),
        (numbers(50), "stood where"),
        (numbers(50).shuffle(8).take(9), r"stood where take\(9\) is now"),
        (numbers(51).shuffle(8), "New data can join a mix as a source of its own"),
    ],
)
def test_other_changes_are_refused_by_name(after, message):
    first = fl.Loader(numbers(50).shuffle(8), 5)
    next(iter(first))
    with pytest.raises(fl.StateError, match="pass strict=False"):
        fl.Loader(after, 5).load_state_dict(first.state_dict())
    with pytest.raises(fl.StateError, match=message):
        fl.Loader(after, 5).load_state_dict(first.state_dict(), strict=False)


def test_a_file_that_has_changed_is_not_taken_for_an_added_one(tmp_path):
    first = fl.Loader(write(tmp_path, "jsonl", "1", "2"), 5)
    next(iter(first))
    (tmp_path / "2.jsonl").write_text('{"id": 1}\n')
    with pytest.raises(fl.StateError, match="former files cannot be read by themselves"):
        fl.Loader(write(tmp_path, "jsonl", "3"), 5).load_state_dict(
            first.state_dict(), strict=False
        )
