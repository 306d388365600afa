"""The datasets of PyTorch and of Hugging Face."""

import collections
import io
import os
import random
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from contract import check_contract, plain
from datasets.distributed import split_dataset_by_node
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import feedline as fl

ROWS = [{"n": n, "text": f"t{n}", "ids": list(range(n % 3 + 1))} for n in range(15)]


def made_by(item, length=12):
    """The class is local, so that it goes to other processes by value."""

    class Items:
        def __len__(self):
            return length

        def __getitem__(self, index):
            return item(index)

    return Items()


def test_a_map_style_dataset_keeps_the_contract_and_its_tuples_are_named():
    features = torch.arange(26.0).reshape(13, 2)
    source = fl.source(TensorDataset(features, torch.arange(13)), columns=["x", "y"])
    expected = [{"x": features[n].numpy(), "y": n} for n in range(13)]
    check_contract(source.shuffle(), expected, resumes=3)


def test_batches_equal_those_of_a_dataloader():
    data = Subset(TensorDataset(torch.rand(9, 2, 3), torch.rand(9), torch.arange(9)), [8, 1, 3])
    ours = fl.Loader(fl.source(data, columns=["x", "w", "y"]), 2, format="torch")
    for batch, theirs in zip(ours, DataLoader(data, 2), strict=True):
        torch.testing.assert_close([batch[name] for name in "xwy"], theirs, rtol=0, atol=0)


def test_each_rank_fetches_only_its_own_items():
    fetched = []

    class Spy(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            fetched.append(index)
            return {"n": index}

    train, _ = fl.source(Spy()).split([0.8, 0.2])
    for pipeline in (fl.source(Spy()).shuffle(), train.shuffle(7).take(18)):
        for rank in range(3):
            fetched.clear()
            loader = fl.Loader(pipeline, 2, rank=rank, world_size=3)
            own = np.concatenate([batch["n"] for batch in loader])
            assert sorted(fetched) == sorted(own)
            assert {type(index) for index in fetched} == {int}


def test_a_dataset_larger_than_the_window_is_still_permuted_whole():
    source = fl.source(range(10**9), columns=["n"]).shuffle()
    assert np.ptp(next(iter(fl.Loader(source, 64)))["n"]) > 8 * 10**8


@pytest.mark.slow
def test_under_processes_items_are_fetched_there_with_generators_seeded_by_row():
    def augmented(index):
        legacy = np.random.rand()  # noqa: NPY002
        return os.getpid(), (random.random(), legacy, torch.rand(()).item())

    source = fl.source(made_by(augmented), columns=["pid", "draws"])

    def epochs(batch_size, workers):
        with fl.Loader(
            source, batch_size, collate=list, executor="processes", workers=workers
        ) as it:
            rows = [row for _ in range(2) for batch in it for row in batch]
        assert os.getpid() not in {row["pid"] for row in rows}
        return [row["draws"] for row in rows]

    draws = epochs(5, 2)
    assert len({draw for row in draws for draw in row}) == 2 * 12 * 3
    assert epochs(1, 1) == draws


def test_a_failing_item_is_named_and_is_the_cause():
    source = fl.source(made_by(lambda index: {"n": 1 / (index - 7)}))
    with pytest.raises(fl.DataError, match=r"source\(Items\): row 7 .* ZeroDivision") as raised:
        list(source.shuffle().rows())
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_items_that_do_not_match_columns_are_an_error_with_the_remedy():
    with pytest.raises(fl.DataError, match="2 values must be named"):
        next(fl.source(made_by(lambda index: (1, 2))).rows())
    with pytest.raises(fl.DataError, match="Did you mean 'label'"):
        next(fl.source(made_by(lambda index: {"label": 1}), columns=["labels"]).rows())


def test_named_tuples_and_lists_of_tuples_are_rows():
    pair = collections.namedtuple("Pair", "x y")
    assert next(fl.source(made_by(lambda index: pair(1, 2))).rows()) == {"x": 1, "y": 2}
    assert list(fl.source([(1, 2)], columns=["a", "b"]).rows()) == [{"a": 1, "b": 2}]


def test_an_iterable_dataset_is_replayed_even_if_it_has_a_length():
    class Stream(IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return ((torch.full((2,), n), n) for n in range(11))

    expected = [{"x": np.full(2, n), "y": n} for n in range(11)]
    check_contract(fl.source(Stream(), columns=["x", "y"]), expected, resumes=2)


def test_a_dataloader_is_refused():
    with pytest.raises(fl.ArgumentError, match="Pass its dataset"):
        fl.source(DataLoader(ROWS))


@pytest.fixture(scope="module")
def dataset():
    return datasets.Dataset.from_list(ROWS)


def test_a_hugging_face_dataset_keeps_the_contract_and_honours_select(dataset):
    chosen = [9, 2, 2, 14, 0, 5, 6, 7]
    source = fl.source(dataset.select(chosen))
    assert list(source.rows()) == [ROWS[n] for n in chosen]
    check_contract(source.shuffle(), [ROWS[n] for n in chosen], resumes=2)


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data.with_transform(lambda batch: {"double": [2 * n for n in batch["n"]]}),
        lambda data: data.shuffle(seed=1).with_format(None, columns=["text"]),
        lambda data: data.with_format("numpy", columns=["ids"], output_all_columns=True),
        lambda data: data.to_iterable_dataset(num_shards=3).map(lambda row: {"m": -row["n"]}),
    ],
)
def test_the_rows_are_those_that_the_dataset_itself_gives(dataset, view):
    assert list(map(plain, fl.source(view(dataset)).rows())) == list(map(plain, view(dataset)))


def test_a_table_format_still_gives_rows(dataset):
    assert list(fl.source(dataset.with_format("pandas")).rows()) == ROWS


def test_an_iterable_hugging_face_dataset_keeps_the_contract(dataset):
    source = fl.source(dataset.to_iterable_dataset(num_shards=2), columns=["n"])
    check_contract(source, [{"n": n} for n in range(15)], resumes=2)


def test_two_readers_of_one_iterable_dataset_do_not_disturb_each_other():
    data = datasets.Dataset.from_dict({"n": range(300)}).to_iterable_dataset(num_shards=10)
    source = fl.source(data.map(lambda row: row))
    pairs = fl.zip([source, source.rename({"n": "m"})]).rows(workers=0)
    assert list(pairs) == [{"n": n, "m": n} for n in range(300)]
    first, second = (source.rows(workers=0) for _ in range(2))
    head = list(islice(first, 45))
    assert list(islice(second, 8)) == head[:8]
    assert head + list(first) == [{"n": n} for n in range(300)]


def test_images_are_decoded_unless_the_feature_says_not_to():
    Image.new("RGB", (3, 2), "red").save(png := io.BytesIO(), "PNG")
    data = datasets.Dataset.from_dict({"image": [{"bytes": png.getvalue(), "path": None}]})
    assert next(fl.source(data.cast_column("image", datasets.Image())).rows())["image"].size == (
        3,
        2,
    )
    raw = fl.source(data.cast_column("image", datasets.Image(decode=False)))
    assert next(raw.rows())["image"]["bytes"] == png.getvalue()


def test_all_splits_at_once_and_one_nodes_share_are_refused(dataset):
    with pytest.raises(fl.ArgumentError, match=r"Pass dataset\['train'\]"):
        fl.source(datasets.DatasetDict(train=dataset, test=dataset))
    with pytest.raises(fl.ArgumentError, match="already split by node"):
        fl.source(split_dataset_by_node(dataset.to_iterable_dataset(), 0, 2))


def test_datasets_can_be_cached_and_a_change_in_them_is_noticed(dataset, tmp_path):
    views = [
        lambda: dataset.select([1, 0]),
        lambda: dataset.select([2, 0]),
        lambda: dataset.with_transform(lambda batch: {"n": batch["n"]}),
        lambda: dataset.with_transform(lambda batch: {"n": batch["text"]}),
        lambda: dataset.to_iterable_dataset(),
        lambda: Subset(dataset, [3]),
        lambda: made_by(lambda index: {"n": int(torch.ones(2).sum())}),
    ]
    for view in views * 2:
        source = fl.source(view())
        assert list(source.cache(tmp_path).rows()) == list(source.rows())
    assert len(list(tmp_path.iterdir())) == len(views)
