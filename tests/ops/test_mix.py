"""The shares of a mix, the rules that end it, and changing it at a resume."""

import json
import math
from collections import Counter
from itertools import islice, permutations

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from contract import cut_by
from data import documents, ids, ids_of, numbers, small, stored

import feedline as fl
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run

SIZES = {"a": 2, "b": 5, "c": 9}


def sources(rows):
    return Counter(row["source"] for row in rows)


@pytest.mark.parametrize("names", list(permutations(SIZES)))
@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("shuffled", [True, False])
def test_each_rule_holds_for_each_order_of_listing(names, counted, shuffled):
    parts = {name: numbers(SIZES[name]) for name in names}
    if not counted:
        parts = {name: part.filter(lambda _: True) for name, part in parts.items()}

    def rows(mix, **options):
        mixed = mix(parts, **options, into="source")
        return list((mixed.shuffle() if shuffled else mixed).rows(workers=0))

    for mix in (fl.round_robin, lambda parts, **options: fl.sample(parts, [1, 1, 1], **options)):
        assert sources(rows(mix, until="shortest")) == dict.fromkeys(SIZES, 2)
        once, longest = rows(mix, until="once"), rows(mix, until="longest")
        assert sources(once) == SIZES
        assert sources(longest) == dict.fromkeys(SIZES, 9)
        for seen in (once, longest):
            assert len({(row["source"], row["id"]) for row in seen}) == 16


@pytest.mark.slow
@pytest.mark.parametrize("test", [lambda k: pc.field("k") == k, lambda k: lambda r: r["k"] == k])
def test_many_filters_of_one_source_cost_a_few_tasks_each(test, monkeypatch):
    tasks, evaluate = [], Run.evaluate
    monkeypatch.setattr(Run, "evaluate", lambda *a, **k: tasks.append(1) or evaluate(*a, **k))
    source = fl.source(pa.table({"id": range(1000), "k": [n % 200 for n in range(1000)]}))
    mix = fl.sample([source.filter(test(k)) for k in range(200)], [1] * 200, until="once")
    with cut_by(TaskSizes(task_seconds=math.inf)):
        assert sorted(ids_of(fl.Loader(mix, 100, workers=2))) == list(range(1000))
    assert len(tasks) < 2 * 200


def test_round_robin_takes_turns():
    parts = [numbers(2), numbers(4, 10)]
    assert ids(fl.round_robin(parts, until="once")) == [0, 10, 1, 11, 12, 13]
    assert ids(fl.round_robin(parts)) == [0, 10, 1, 11, 0, 12, 1, 13]


@pytest.mark.parametrize("kind", ["dicts", "jsonl"])
def test_shortest_walks_through_the_large_sources_from_epoch_to_epoch(kind, tmp_path):
    english, french, zulu = (
        stored(kind, documents(size, first), tmp_path / str(size)).shuffle(50)
        for size, first in ((1000, 0), (100, 1000), (10, 2000))
    )
    mix = fl.sample([english, french, zulu], [50, 40, 10], until="shortest")
    loader = fl.Loader(mix, 25, workers=0)
    epochs = [ids_of(loader) for _ in range(20)]
    assert {len(epoch) for epoch in epochs} == {100}
    assert sorted(n for epoch in epochs for n in epoch if n < 1000) == list(range(1000))
    loader.set_epoch(7)
    assert ids_of(loader) == epochs[7]


@pytest.mark.slow
def test_shares_are_exact_over_any_long_stretch_and_a_tiny_weight_gets_its_turn():
    parts = {name: numbers(500) for name in "abc"}
    mix = fl.sample(parts, [0.6999, 0.3, 0.0001], until="never", into="source")
    rows = list(islice(mix.rows(), 20_480))
    assert sources(rows) == {"a": 14_334, "b": 6144, "c": 2}
    assert abs(sources(rows[5120:8192])["b"] - 0.3 * 3072) < 1


def test_a_short_source_is_reshuffled_when_it_repeats_and_its_repeats_are_counted():
    loader = fl.Loader(
        fl.sample({"long": numbers(60, 100), "short": numbers(20).shuffle()}, [1, 1]), 8
    )
    short = [n for n in ids_of(loader) if n < 100]
    assert sorted(short[:20]) == sorted(short[20:40]) == list(range(20))
    assert short[:20] != short[20:40]
    assert loader.stats().repeated == 40
    assert loader.stats().mix == {"long": 60, "short": 60}


def test_a_zero_weight_leaves_a_source_out():
    assert ids(fl.sample([numbers(3), numbers(0), numbers(5, 10)], [1, 0, 0])) == [0, 1, 2]


@pytest.mark.parametrize("until", ["shortest", "longest", "once", "never"])
def test_an_empty_source_is_refused_by_name(until):
    with pytest.raises(fl.ArgumentError, match="'none' has no rows"):
        fl.sample({"some": numbers(3), "none": numbers(0)}, [1, 1], until=until)
    filtered = {"some": numbers(3), "none": numbers(9).filter(lambda _: False)}
    with pytest.raises(fl.DataError, match="'none' has no rows"):
        next(fl.sample(filtered, [1, 1], until=until).rows())


AFTER_THE_MIX = {
    "nothing": lambda mix: mix,
    "filter": lambda mix: mix.filter(lambda _: True),
    "shuffle": lambda mix: mix.shuffle(16),
    "two shuffles": lambda mix: mix.shuffle(7).filter(lambda _: True).shuffle(16),
    "runs": lambda mix: mix.map_batches(lambda batch: batch, batch_rows=13),
    "mix": lambda mix: fl.round_robin([mix], until="once"),
}


def resumed_in_stages(build, stages, steps):
    """The rows of a job that is restarted with each of `stages` in turn. The last runs on."""
    state, seen = None, []
    for stage in stages:
        loader = fl.Loader(small(build(stage)), 1, workers=0)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        seen.append(list(islice(loader, 600 if stage is stages[-1] else steps)))
        state = loader.state_dict()
    return seen


def mix_of(weights, until, kind="dicts", folder=None):
    parts = {
        name: stored(kind, documents(60, 100 * "abc".index(name)), folder and folder / name)
        for name in weights
    }
    return fl.sample({k: v.shuffle(8) for k, v in parts.items()}, weights, until=until)


@pytest.mark.slow
@pytest.mark.parametrize("after", AFTER_THE_MIX)
@pytest.mark.parametrize("steps", [1, 10, 17, 26])
def test_new_weights_and_added_sources_lose_and_repeat_nothing(after, steps):
    stages = [{"a": 9, "b": 1}, {"a": 0, "b": 1, "c": 2}, {"c": 1, "a": 1, "b": 4}]
    for chain in (stages, [stages[0], stages[1], dict(stages[1]), stages[2]]):
        seen = resumed_in_stages(lambda w: AFTER_THE_MIX[after](mix_of(w, "once")), chain, steps)
        wanted = [first + n for first in (0, 100, 200) for n in range(60)]
        assert sorted(n for batches in seen for n in ids_of(batches)) == wanted


@pytest.mark.parametrize("after", ["nothing", "shuffle"])
def test_new_weights_take_effect_and_a_further_resume_changes_nothing(after, tmp_path):
    def build(weights):
        return AFTER_THE_MIX[after](mix_of(weights, "never", "jsonl", tmp_path))

    old, new = {"a": 9, "b": 1}, {"a": 1, "b": 4}
    _, straight = map(ids_of, resumed_in_stages(build, [old, new], 5))
    assert sum(n < 100 for n in straight[100:500]) == pytest.approx(80, abs=8)
    _, *broken = map(ids_of, resumed_in_stages(build, [old, dict(new), dict(new), new], 5))
    assert [n for stage in broken for n in stage][:600] == straight


@pytest.mark.parametrize("steps", range(1, 14))
def test_a_removed_source_takes_no_token_of_the_others_with_it(steps):
    def build(weights):
        parts = {
            name: fl.source(
                [{"input_ids": [first + 7 * n + i for i in range(7)]} for n in range(30)]
            )
            for name, first in (("a", 1), ("b", 1001))
            if name in weights
        }
        return fl.sample(parts, weights, until="once").pack(5)

    seen = resumed_in_stages(build, [{"a": 1, "b": 1}, {"a": 1}], steps)
    tokens = [int(t) for stage in seen for batch in stage for t in batch["input_ids"][0]]
    assert [t for t in tokens if 0 < t < 1000] == list(range(1, 211))
    assert max(batch["input_ids"].max() for batch in seen[1]) < 1000


def finished(before, after, steps):
    first, second = (fl.Loader(each, 100, workers=0) for each in (before, after))
    seen = ids_of(islice(first, steps))
    second.load_state_dict(first.state_dict())
    return seen, second


A, B, C = (numbers(3000, first) for first in (0, 10_000, 20_000))


@pytest.mark.parametrize(
    ("before", "after", "window"),
    [
        ({"a": A, "b": B}, {"a": A, "b": B, "c": C.shuffle()}, 2000),
        ({"a": A, "b": B}, {"a": A, "b": B, "c": C}, 7000),
    ],
)
def test_a_shuffle_after_a_changed_mix_rebuilds_the_same_window(before, after, window):
    mixes = (fl.sample(s, [1] * len(s), until="once").shuffle(window) for s in (before, after))
    seen, rest = finished(*mixes, 5)
    assert sorted(n for n in seen + ids_of(rest) if n < 20_000) == ids(A) + ids(B)


def test_weights_that_change_between_epochs_apply_at_once():
    mixes = (fl.sample([A, numbers(500)], w, until="shortest").shuffle() for w in ([1, 1], [3, 1]))
    _, rest = finished(*mixes, 10)
    assert len(list(rest)) == len(rest) == 20


def test_a_window_that_is_carried_into_the_next_epoch_keeps_its_weights():
    def build(weights):
        inner = fl.sample([A, B], weights, until="once").shuffle(6000)
        return fl.round_robin([inner, numbers(1000, 20_000)], until="shortest")

    seen, rest = finished(build([1, 1]), build([1, 3]), 5)
    seen += [n for _ in range(6) for n in ids_of(rest)]
    assert sorted(n for n in seen if n < 20_000) == ids(A) + ids(B)


def test_a_mix_within_concat_carries_on_after_a_resume_beyond_it():
    def build(weights):
        return fl.concat([fl.sample([A, numbers(500, 10_000)], weights, until="shortest"), C])

    _, second = finished(build([1, 1]), build([3, 1]), 40)
    list(islice(second, 25))
    third = fl.Loader(build([3, 1]), 100)
    third.load_state_dict(second.state_dict())
    list(third)
    assert next(n for n in ids_of(third) if n < 10_000) == 2000


def test_a_source_whose_weight_has_just_become_zero_cannot_be_removed_either():
    stages = [{"a": 1, "b": 1}, {"a": 1, "b": 0}, {"a": 1}]
    with pytest.raises(fl.StateError, match="'b' is no longer in the mix"):
        resumed_in_stages(lambda w: mix_of(w, "never").shuffle(16), stages, 1)


def test_a_source_that_a_window_still_holds_must_stay_with_the_weight_zero():
    with pytest.raises(fl.StateError, match=r"'b' is no longer in the mix.*weight 0"):
        resumed_in_stages(lambda w: mix_of(w, "never").shuffle(16), [{"a": 1, "b": 1}, {"a": 1}], 3)


@pytest.mark.parametrize("steps", [7, 20])
def test_under_shortest_sources_carry_on_into_the_epochs_after_new_weights(steps):
    def loader(weights):
        parts = {"big": numbers(500, 100), "small": numbers(10)}
        return fl.Loader(small(fl.sample(parts, weights, until="shortest")), 1, workers=0)

    first, second = loader([1, 1]), loader([3, 1])
    seen = ids_of(islice(first, steps))
    second.load_state_dict(first.state_dict())
    seen += [n for _ in range(3) for n in ids_of(second)]
    big = [n for n in seen if n >= 100]
    assert big == list(range(100, 100 + len(big)))
    second.seek(5)
    sought = ids_of(second)
    assert len(sought) == 35
    assert big[-1] < min(n for n in sought if n >= 100) <= big[-1] + 6


def test_steps_before_a_change_of_weights_cannot_be_sought():
    first, second = (fl.Loader(mix_of(w, "never"), 2) for w in ({"a": 1, "b": 1}, {"a": 1, "b": 3}))
    list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    batches = list(islice(second, 4))
    rows = [origins[0].row for origins in second.origin(6)]
    assert rows == [n % 100 for n in batches[1]["id"]]
    with pytest.raises(fl.ArgumentError, match="before the resume that changed the mix"):
        second.seek(4)
