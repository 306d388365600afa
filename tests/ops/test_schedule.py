"""Weights that change at given rows, and weights that count tokens."""

import json
import random
from collections import Counter
from itertools import accumulate, islice, product

import pytest
from contract import check_contract, job
from data import by_bytes, documents, ids, ids_of, numbers, small, stored

import feedline as fl
from feedline.cache import format1

NAMES = "abc"


def parts(size=400):
    return {name: numbers(size, 1000 * n) for n, name in enumerate(NAMES)}


def letters(batches):
    return "".join(NAMES[n // 1000] for n in ids_of(batches))


def first(mix, rows):
    return letters(islice(fl.Loader(mix, 1, workers=0), rows))


def anneal(**options):
    schedule = fl.Schedule({0: [3, 1, 0], 37: [0, 1, 0], 1500: [1, 0, 4]}, **options)
    return fl.sample(parts(), schedule, until="never")


def test_a_change_takes_effect_at_its_row_and_a_source_may_start_at_zero():
    seen = first(anneal(), 3500)
    assert Counter(seen[:37]) == {"a": 28, "b": 9}
    assert set(seen[37:1500]) == {"b"}
    assert Counter(seen[1500:2524]) == {"a": 205, "c": 819}


@pytest.mark.parametrize("order", [small, by_bytes, lambda mix: mix])
@pytest.mark.parametrize(("lanes", "world_size"), [(1, 3), (2, 1), (4, 2), (6, 3), (3, 6)])
def test_it_does_so_under_any_lanes_and_world_size_and_across_a_resume(order, lanes, world_size):
    schedule = fl.Schedule({0: [1, 0, 0], 41: [0, 1, 0], 43: [0, 0, 1]})
    mix = order(fl.sample(parts(), schedule, until="never"))
    early, states = job(mix, lanes, world_size, 6 // world_size, 6)
    late, _ = job(mix, lanes, 1, 1, 12, states)
    seen = [NAMES[int(row.split("'")[3]) // 1000] for step in early + late for row in step]
    assert "".join(seen) == "a" * 41 + "bb" + "ccccc"


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["rows", "tokens"])
@pytest.mark.parametrize("until", ["never", "longest", "shortest", "once"])
def test_the_promises_hold(unit, until, tmp_path):
    ramp = (unit == "rows") == (until in ("never", "once"))
    sources = {
        name: stored(kind, documents(size, 1000 * n), tmp_path / name).shuffle(7).tokenize("bytes")
        for n, (name, kind, size) in enumerate(
            zip(NAMES, ("jsonl", "dicts", "parquet"), (25, 9, 14), strict=True)
        )
    }
    scale = 8 if unit == "tokens" else 1
    schedule = fl.Schedule({0: [3, 1, 0], 7 * scale: [1, 1, 0], 16 * scale: [2, 1, 2]}, ramp=ramp)
    mix = small(fl.sample(sources, schedule, until=until, unit=unit))
    check_contract(mix, limit=45 if until == "never" else None, resumes=6)
    check_contract(mix.pack(16), limit=30 if until == "never" else None, resumes=4)


@pytest.mark.parametrize("unit", ["rows", "tokens"])
def test_each_rule_ends_a_schedule(unit):
    sources = {
        n: numbers(k, 1000 * i, input_ids=[7])
        for i, (n, k) in enumerate(zip(NAMES, (2, 5, 9), strict=True))
    }

    def counts(until):
        schedule = fl.Schedule({0: [1, 1, 0], 2: [1, 1, 1]})
        return Counter(first(fl.sample(sources, schedule, until=until, unit=unit), 99))

    assert counts("shortest") == {"a": 2, "b": 2, "c": 1}
    assert counts("longest") == {"a": 10, "b": 10, "c": 9}
    assert counts("once") == {"a": 2, "b": 5, "c": 9}


def test_a_mix_that_ends_before_its_last_key_says_so():
    mix = fl.sample(parts(5), fl.Schedule({0: [1, 1, 1], 100: [1, 1, 2]}))
    with pytest.warns(fl.FeedlineWarning, match="after 15 rows, before its schedule's key 100"):
        ids(mix)


def test_a_ramp_follows_a_straight_line():
    ramp = fl.Schedule({0: [1, 0, 0], 1000: [1, 0, 0], 5000: [0, 5, 0]}, ramp=True)
    seen = first(fl.sample(parts(), ramp, until="never"), 5200)
    for rows, given in enumerate(accumulate(letter == "b" for letter in seen), 1):
        into = min(max(0, rows - 1000), 4000)
        assert given == pytest.approx(into**2 / 8000 + max(0, rows - 5000), abs=8)
    assert set(seen[:1000]) == {"a"}
    assert set(seen[5000:]) == {"b"}


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("ramp", [True, False])
def test_neither_a_ramp_nor_many_short_steps_starve_a_small_weight(ramp, lanes):
    keys = range(0, 6001, 6000 if ramp else 50)
    weights = {key: [899 - key / 10, 100 + key / 10, 1] for key in keys}
    mix = fl.sample(parts(), fl.Schedule(weights, ramp=ramp), until="never")
    seen = letters(islice(fl.Loader(mix, 1000, lanes=lanes, workers=0), 6))
    assert seen.count("c") == pytest.approx(6, abs=1)


@pytest.mark.parametrize("before", [[1, 1, 0], fl.Schedule({0: [1, 1, 0], 9999: [1, 0, 0]})])
@pytest.mark.parametrize("lanes", [1, 2])
def test_a_schedule_that_a_resume_brings_counts_from_the_start_of_the_run(before, lanes):
    def resumed(weights, state, steps):
        mix = fl.sample(parts(3000), weights, until="never")
        loader = fl.Loader(mix.map(dict), 10, lanes=lanes, workers=0)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return ids_of(islice(loader, steps)), loader.state_dict()

    def parts(size):
        return {name: numbers(size, 10_000 * n) for n, name in enumerate(NAMES)}

    after = fl.Schedule({0: [1, 1, 0], 1234: [0, 0, 1]})
    early, state = resumed(before, None, 110)
    straight, _ = resumed(after, state, 30)
    assert [n >= 20_000 for n in early + straight] == [False] * 1234 + [True] * 166
    assert len(set(early + straight)) == 1400
    some, state = resumed(after, state, 7)
    assert some + resumed(after, state, 23)[0] == straight


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_new_key_holds_beyond_the_window_in_hand_and_draws_a_warning_within_it(lanes):
    def loader(weights, state=None):
        mix = fl.sample(parts(), weights, until="never").shuffle(8)
        each = fl.Loader(mix, 4, lanes=lanes, workers=0)
        each.load_state_dict(json.loads(json.dumps(state or each.state_dict())))
        return each

    before, schedule = loader([1, 1, 0]), fl.Schedule({0: [1, 1, 0], 320: [0, 0, 1]})
    early = ids_of(islice(before, 9))
    after = loader(schedule, before.state_dict())
    early += ids_of(islice(after, 20))
    seen = early + ids_of(islice(loader(schedule, after.state_dict()), 71))
    assert [n >= 2000 for n in seen] == [False] * 320 + [True] * 80
    assert len(set(seen)) == 400
    with pytest.warns(fl.FeedlineWarning, match="among rows that a later window had in hand"):
        loader(fl.Schedule({0: [1, 1, 0], 38: [0, 0, 1]}), before.state_dict())


def test_a_schedule_may_give_way_to_plain_weights_and_to_fewer_sources():
    first_run = fl.Loader(anneal(), 10, workers=0)
    seen = ids_of(islice(first_run, 2))
    sources = {name: part for name, part in parts().items() if name != "b"}
    second = fl.Loader(fl.sample(sources, [1, 3], until="never"), 10, workers=0)
    second.load_state_dict(first_run.state_dict())
    later = ids_of(islice(second, 40))
    assert [n for n in seen + later if n < 1000][:100] == list(range(100))
    assert letters([{"id": later}]).count("c") == pytest.approx(290, abs=25)


def texts(name, count, lengths):
    draw = random.Random(name)
    rows = [{"text": name * draw.choice(lengths)} for _ in range(count)]
    return fl.source(rows).shuffle().tokenize("bytes", eos=False)


def by_tokens(weights):
    sources = {
        "a": texts("a", 300, [0, 1, 3, 8]),
        "b": texts("b", 50, [20, 90]),
        "c": texts("c", 9, [7]),
    }
    return fl.sample(sources, weights, until="never", unit="tokens").pack(64)


def tokens(pipeline, rows, **options):
    batches = islice(fl.Loader(pipeline, 1, workers=0, **options), rows)
    return [bytes(batch["input_ids"][0].tolist()).decode() for batch in batches]


def test_shares_are_exact_in_tokens_and_sources_share_rows():
    rows = tokens(by_tokens([0.3, 0.69, 0.01]), 1500)
    assert sum(len(set(row)) > 1 for row in rows) > len(rows) / 2
    for name, share in zip(NAMES, (0.3, 0.69, 0.01), strict=True):
        given = accumulate(row.count(name) for row in rows)
        assert max(abs(n - share * 64 * row) for row, n in enumerate(given, 1)) <= 90


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 4])
def test_keys_count_tokens_and_hold_from_the_next_document_on(lanes):
    text = "".join(
        tokens(by_tokens(fl.Schedule({0: [1, 0, 1], 6.4e3: [0, 1, 0]})), 200, lanes=lanes)
    )
    assert "b" not in text[:6400]
    assert set(text[6400 + 64 * (lanes - 1) + 8 :]) == {"b"}


def test_packed_rows_of_other_lengths_count_by_their_tokens():
    sources = [texts("a", 99, [50]).pack(10), texts("b", 99, [50]).pack(40)]
    rows = islice(fl.sample(sources, [1, 1], until="never", unit="tokens").rows(), 500)
    assert Counter(len(row["input_ids"]) for row in rows) == {10: 400, 40: 100}


def test_new_weights_in_tokens_lose_and_repeat_no_token():
    def loader(weights):
        sources = {
            name: fl.source(
                [
                    {"input_ids": list(range(n, n + 1 + n % 7))}
                    for n in range(start, start + 2000, 10)
                ]
            )
            for name, start in zip(weights, (10, 10_000, 20_000), strict=False)
        }
        mix = fl.sample(sources, weights, until="once", unit="tokens")
        return fl.Loader(small(mix.pack(9)), 2, workers=0), fl.concat(sources)

    seen, state = [], None
    for weights, steps in (
        ({"a": 1, "b": 3}, 9),
        ({"a": 4, "b": 0, "c": 1}, 11),
        ({"a": 1, "b": 1, "c": 1}, None),
    ):
        each, everything = loader(weights)
        if state:
            each.load_state_dict(state)
        seen += [n for batch in islice(each, steps) for n in batch["input_ids"].ravel() if n]
        state = each.state_dict() if steps else state
    assert sorted(seen) == [n for row in everything.rows() for n in row["input_ids"]]
    with pytest.raises(fl.StateError, match="'c' is no longer in the mix"):
        loader({"a": 1, "b": 1})[0].load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1, 1]}, "with the key 0"),
        ({0: [1, 1, 1], -1: [1, 1, 1]}, "key of a Schedule must be an integer of at least 0"),
        ({0: [1, 1, 1], 2.5: [1, 1, 1]}, "but it is 2.5"),
        ({0: [1, 1, 1], 5: [1, 1]}, "weights has 2 entries"),
        ({0: [1, 1, 1], 5: [0, 0, 0]}, "All weights are 0"),
        ({0: [1, 1, 1], 5: {"a": 1, "b": 1, "d": 1}}, "weights has the names"),
    ],
)
def test_a_faulty_schedule_is_refused(weights, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.sample(parts(), fl.Schedule(weights))


def test_tokens_cannot_be_counted_in_what_has_none():
    with pytest.raises(fl.ArgumentError, match="'a' has no column 'input_ids'"):
        fl.sample(parts(), [1, 1, 1], unit="tokens")
    rows = fl.source([{"input_ids": [1]}, {"input_ids": "text"}])
    with pytest.raises(fl.DataError, match="input_ids must be a list of ids, not 'text'"):
        list(fl.sample([rows], [1], unit="tokens").rows())


def test_a_cache_tells_schedules_and_units_apart(tmp_path):
    sources = [texts("a", 9, [1, 2]), texts("b", 9, [5])]
    (tmp_path / f"_cache-{'0' * format1.DIGITS}").mkdir()  # Then format 1 is looked for too.
    for keys, unit in product([(0,), (0, 3), (0, 4)], ["rows", "tokens"]):
        mix = fl.sample(sources, fl.Schedule({key: [1, 1 + key] for key in keys}), unit=unit)
        assert list(mix.cache(tmp_path).rows()) == list(mix.rows())
    assert len(list(tmp_path.glob("_cache-*/"))) == 1 + 6
