"""The stand-ins for older pyarrow, which run here on any version."""

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.data import old_arrow

WORDS = ["a", None, "long enough to lie in a buffer", "", "é"]
VIEW, TEXT = pa.string_view(), pa.large_string()
NARROW = pa.struct({"b": pa.int8(), "a": VIEW})
WIDE = pa.struct({"a": TEXT, "new": pa.list_(pa.bool_()), "b": pa.int64()})
PAIRS = [{"b": n, "a": word} if n != 3 else None for n, word in enumerate(WORDS)]


@pytest.fixture(autouse=True)
def as_in_version_17(monkeypatch):
    monkeypatch.setattr(old_arrow, "_VERSION", 17)
    monkeypatch.delattr(pa, "concat_batches", raising=False)


@pytest.mark.parametrize(
    ("cells", "kind", "target"),
    [
        (WORDS, VIEW, TEXT),
        ([b"\xff", None, b"x" * 20], pa.binary_view(), pa.large_binary()),
        ([["x"], None, WORDS, []], pa.list_(VIEW), pa.large_list(TEXT)),
        ([["x"], None, WORDS, []], pa.large_list(VIEW), pa.large_list(TEXT)),
        ([WORDS[:2], None, WORDS[2:4]], pa.list_(VIEW, 2), pa.list_(TEXT, 2)),
        ([[("k", "v")], None, [("l", None)]], pa.map_(VIEW, VIEW), pa.map_(TEXT, TEXT)),
        (PAIRS, NARROW, WIDE),
        ([PAIRS[:1], None, PAIRS], pa.list_(NARROW), pa.list_(WIDE)),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
@pytest.mark.parametrize("start", [0, 1])
def test_a_cast_keeps_every_value(cells, kind, target, start):
    values, wanted = pa.array(cells, kind)[start:], pa.array(cells[start:], target)
    found = old_arrow.cast(values, target)
    found.validate(full=True)
    assert found.equals(wanted)
    twice = old_arrow.cast(pa.chunked_array([values, values]), target)
    assert twice.equals(pa.chunked_array([wanted, wanted]))


def test_a_dictionary_of_views_keeps_its_indices():
    values = pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", "b"], VIEW))
    found = old_arrow.cast(values, pa.dictionary(pa.int64(), TEXT))
    assert (found.indices.to_pylist(), found.to_pylist()) == ([1, None, 0], ["b", None, "a"])


def test_only_the_items_within_a_slice_must_fit():
    values, target = pa.array([[1], [300]]), pa.list_(pa.int8())
    assert old_arrow.cast(values[:1], target).to_pylist() == [[1]]
    with pytest.raises(pa.ArrowInvalid, match="300"):
        old_arrow.cast(values, target)


def test_joined_batches_keep_their_schema_and_get_memory_of_their_own():
    schema = pa.schema([pa.field("n", pa.int64(), nullable=False)], {"key": "value"})
    batch = pa.record_batch([np.arange(1000)], schema=schema)
    joined = old_arrow.concat_batches([batch[:2], batch[998:]])
    assert joined["n"].to_pylist() == [0, 1, 998, 999]
    assert joined.schema.equals(schema, check_metadata=True)
    assert old_arrow.concat_batches([batch[:2]]).get_total_buffer_size() < 100


def test_json_that_pyarrow_17_leaves_undecoded_draws_a_warning():
    marked = pa.field("item", pa.binary(), metadata={"ARROW:extension:name": "arrow.json"})
    schema = pa.schema({"id": pa.int64(), "messages": pa.list_(marked)})
    with pytest.warns(fl.FeedlineWarning, match=r"'messages' .* arrow\.json.* pyarrow 18") as found:
        old_arrow.warn_of_unknown_types(schema)
    assert len(found) == 1


def test_keys_that_arrow_has_sorted_get_their_order_back(monkeypatch):
    monkeypatch.setattr(old_arrow, "_sorts_keys", lambda: True)
    values = [None, {"z": [{"y": 1, "x": 2}, None], "b": 3}, {"a": 4, "z": None}]
    inner = pa.list_(pa.struct({"x": pa.int64(), "y": pa.int64()}))
    by_name = pa.array(values, pa.struct({"a": pa.int64(), "b": pa.int64(), "z": inner}))
    found = old_arrow.with_keys_in_order(by_name, values).to_pylist()
    assert repr(found[:2]) == repr([None, values[1] | {"a": None}])
