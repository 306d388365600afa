"""A PyTorch Dataset gives under a Loader what it gives under a DataLoader."""

import inspect
import json
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

import datasets
import numpy as np
import pytest
import torch
from contract import check_contract
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import tv_tensors

import feedline as fl


class Pair(NamedTuple):
    x: Any
    y: Any


class Items(Dataset):
    def __init__(self, item, length=10):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


class Stream(IterableDataset):
    def __init__(self, item):
        self.item = item

    def __iter__(self):
        return map(self.item, range(10))


def ones(n, *shape, **options):
    return torch.full(shape, n, **options)


def nested(n):
    return {
        "id": n,
        "weight": n / 3,
        "flag": n % 2 == 0,
        "name": f"row {n}",
        "score": ones(n / 3),
        "half": ones(n, 2, dtype=torch.bfloat16),
        "array": np.full((2, 2), n, np.int16),
        "size": (n, 2 * n),
        "views": [ones(n, 3), ones(n + 0.5, 2)],
        "pair": Pair(ones(n, 2), "a"),
        "inner": {"deeper": {"x": ones(n, 1)}},
    }


ITEMS = {
    "nested dicts": nested,
    "ordered dicts": lambda n: OrderedDict(b=n, a=ones(n, 2)),
    "tuples": lambda n: (ones(n / 2, 3, 2, 2), n, nested(n)),
    "named tuples": lambda n: Pair(ones(n, 2), Pair(n, 0.5)),
    "lists of tensors": lambda n: [ones(n, 2), ones(n, 3)],
    "subclasses": lambda n: tv_tensors.Image(ones(n, 3, 2, 2, dtype=torch.uint8)),
    "strings": str,
    "integers": int,
    "floats": lambda n: n / 3,
}


def assert_same(given, wanted):
    assert type(given) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(given, wanted, rtol=0, atol=0)
    elif isinstance(wanted, dict):
        assert_same(list(given.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for each in zip(given, wanted, strict=True):
            assert_same(*each)
    else:
        np.testing.assert_array_equal(given, wanted, strict=True)


def raw_batches(dataset, **options):
    with fl.Loader(fl.source(dataset, raw=True), 4, **{"workers": 0, **options}) as loader:
        return list(loader)


@pytest.mark.parametrize("kind", [Items, Stream])
@pytest.mark.parametrize("name", ITEMS)
def test_raw_items_give_the_batches_of_a_dataloader(kind, name):
    dataset = kind(ITEMS[name])
    assert_same(raw_batches(dataset), list(DataLoader(dataset, 4)))
    assert_same(raw_batches(dataset, collate=list), list(DataLoader(dataset, 4, collate_fn=list)))


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, pytest.param({"executor": "processes"}, marks=pytest.mark.slow)],
    ids=["threads", "processes"],
)
def test_the_collate_fn_of_detection_runs_unchanged(options):
    class Scenes:
        def __len__(self):
            return 6

        def __getitem__(self, n):
            boxes = tv_tensors.BoundingBoxes(torch.ones(n, 4), format="XYWH", canvas_size=(n, 2))
            return tv_tensors.Image(torch.ones(3, n, 2)), {"boxes": boxes, "id": torch.tensor(n)}

    def collate_fn(batch):
        return tuple(zip(*batch, strict=True))

    given = raw_batches(Scenes(), collate=collate_fn, workers=1, **options)
    assert_same(given, list(DataLoader(Scenes(), 4, collate_fn=collate_fn)))
    assert [each["boxes"].canvas_size for each in given[1][1]] == [(4, 2), (5, 2)]


def test_a_hugging_face_collator_runs_unchanged():
    from transformers import DataCollatorWithFlattening, default_data_collator

    table = datasets.Dataset.from_dict({"input_ids": [[n, 1] for n in range(9)], "label": range(9)})
    for dataset, collator in [
        (table.with_format("torch"), default_data_collator),
        (table.to_iterable_dataset(), DataCollatorWithFlattening()),
    ]:
        wanted = list(DataLoader(dataset, 4, collate_fn=collator))
        assert_same(raw_batches(dataset, collate=collator), wanted)


@pytest.mark.parametrize("kind", [Items, Stream])
def test_raw_items_keep_the_promises(kind):
    items = fl.source(kind(ITEMS["named tuples"]), raw=True).shuffle()
    check_contract(items.map(lambda row: {"pair": row["__item__"]}), resumes=3)


def test_a_dataset_may_reuse_its_buffers_and_collate_may_change_the_items():
    buffer = {"x": torch.zeros(1), "pair": Pair(np.zeros(1), [])}

    def item(n):
        buffer["x"][0] = buffer["pair"].x[0] = n
        return buffer

    def collate(items):
        return [each.pop("x").add_(1).item() + each["pair"].x[0] for each in items]

    assert raw_batches(Items(item, 4), collate=collate) == [[1, 3, 5, 7]]


def test_valid_joins_a_dict_and_stands_beside_any_other_batch():
    flags = torch.tensor([True, True, False, False])
    last = raw_batches(Items(lambda n: {"n": n}), last="pad")[-1]
    assert_same(last, {"n": torch.tensor([8, 9, 8, 9]), "valid": flags})
    last = raw_batches(Items(str), last="pad", collate="".join)[-1]
    assert_same(last, ("8989", flags.numpy()))


def test_collate_gets_the_none_that_a_dataset_gives_for_a_bad_item():
    batches = raw_batches(Items(lambda n: n if n < 3 else None, 8), collate=list)
    assert batches == [[0, 1, 2, None], [None] * 4]


def test_steps_see_the_items_and_may_make_columns_of_them():
    pairs = fl.source(Items(lambda n: (ones(n, 1, 1, 1), n)), raw=True)
    odd = pairs.filter(lambda row: row["__item__"][1] % 2)
    assert fl.Loader(odd, 2).peek()[1].tolist() == [1, 3]
    named = odd.map(lambda row: {"y": row["__item__"][1]})
    assert_same(fl.Loader(named, 2).peek(), {"y": np.array([1, 3])})


def test_raw_items_come_out_of_a_cache_as_they_went_in(tmp_path):
    dataset = Items(lambda n: {"x": ones(n, 2), "pair": (n, "a")})
    fl.source(dataset).cache(tmp_path).count()
    cached = fl.source(dataset, raw=True).cache(tmp_path)
    assert_same(list(fl.Loader(cached, 4)), list(DataLoader(dataset, 4)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.source(Items(int), raw=True, columns=["x"]), "only one of the two"),
        (lambda: fl.source({"x": [1]}, raw=True), "which has columns"),
        (lambda: raw_batches(Items(int), pad={"__item__": 0}), "pad works on columns"),
        (lambda: raw_batches(Items(int), format="arrow"), "format='arrow' works on columns"),
    ],
)
def test_what_does_not_go_with_raw_is_refused(make, message):
    with pytest.raises(fl.ArgumentError, match=message):
        make()


def targets(item=nested, **options):
    dataset = fl.source(Items(lambda n: (n, item(n))), columns=["n", "target"])
    return fl.Loader(dataset, 4, **{"workers": 0, "format": "torch", **options}).peek()["target"]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_a_column_of_dicts_is_collated_by_key(options):
    wanted = torch.utils.data.default_collate(list(map(nested, range(4))))
    given = targets(**options)
    assert_same(dict(given), wanted)
    assert_same(dict(pickle.loads(pickle.dumps(given)).items()), wanted)
    assert ("id" in given, "other" in given, given.get("other")) == (True, False, None)


def test_a_column_of_dicts_is_still_a_list_of_them():
    given = targets(lambda n: {"id": n})
    assert given == [{"id": n} for n in range(4)] == json.loads(json.dumps(given))
    assert (given[1], given[2:]) == ({"id": 1}, [{"id": 2}, {"id": 3}])
    assert type(targets(format="numpy")) is list


def test_a_key_that_cannot_be_collated_is_in_nobodys_way():
    given = targets(lambda n: {"id": n, "boxes": torch.ones(n, 4)})
    assert given["id"].tolist() == [len(each["boxes"]) for each in given]
    with pytest.raises(fl.DataError, match=r"'boxes' cannot be collated.*fl\.Pad"):
        given["boxes"]


def test_what_a_transform_does_by_key_reaches_the_device():
    def changed(batch, rng):
        batch["target"]["twice"] = 2 * batch["target"]["id"].add_(1)
        return batch

    given = targets(transform=changed, device="cpu")
    assert (given["id"].tolist(), given["twice"].tolist()) == ([1, 2, 3, 4], [2, 4, 6, 8])
    moved = targets(transform=changed, device="meta")
    assert {moved[key].device.type for key in ("twice", "weight", "array")} == {"meta"}


def test_it_does_so_also_in_a_tuple():
    def changed(batch, rng):
        batch["target"]["id"] += 1
        return batch["n"], batch["target"]

    dataset = fl.source(Items(lambda n: {"n": n, "target": {"id": n}}))
    assert fl.Loader(dataset, 2, transform=changed, device="cpu").peek()[1]["id"].tolist() == [1, 2]


def test_accelerate_moves_a_column_of_dicts():
    from accelerate.utils import send_to_device

    moved = send_to_device({"target": targets()}, "meta")["target"]
    assert moved["id"].is_meta
    assert moved["inner"]["deeper"]["x"].is_meta


OURS = inspect.signature(fl.Loader).parameters


@pytest.mark.parametrize("name", sorted(inspect.signature(DataLoader).parameters.keys() - OURS))
def test_each_argument_of_a_dataloader_is_answered(name):
    with pytest.raises(fl.ArgumentError, match=f"Loader takes no {name}. "):
        fl.Loader(Items(int), **{name: None})


def test_the_answers_name_our_spelling():
    with pytest.raises(TypeError) as caught:
        fl.Loader(Items(int), 4, shuffle=True, num_workers=2, collate_fn=list, sampler=None)
    wanted = ["shuffle()", "workers=", "collate=", "resample(weights=", "batch_by(key, size)"]
    assert all(each in str(caught.value) for each in wanted)
    with pytest.raises(TypeError, match="unexpected keyword argument 'shufle'"):
        fl.Loader(Items(int), 4, shufle=True)
