"""The quick ways to a dataset's items give the rows that one `__getitem__` at a time gives."""

import random
import threading
import time

import datasets
import numpy as np
import pytest
import torch
from contract import LARGE, cut_by, plain
from torch.utils.data import Dataset, StackDataset, Subset

import feedline as fl
from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.sources.objects.map_style import MapStyle
from feedline.sources.objects.values import as_row

LENGTH = 900
X, Y = torch.arange(LENGTH * 3.0).reshape(LENGTH, 3), torch.arange(LENGTH)


class Items(Dataset):
    def __init__(self, item):
        self.item, self.single = item, []

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.single.append(index)
        return self.item(index)


class Batched(Items):
    def __getitems__(self, indices):
        return [self.item(index) for index in indices]


def rows(dataset, names=None):
    with cut_by(LARGE):
        return list(map(plain, fl.source(dataset, columns=names).rows(workers=0)))


def wanted(item, names=None):
    return [plain(as_row(item(index), names)) for index in range(LENGTH)]


def one_buffer():
    buffer = torch.empty(3)
    return lambda n: (buffer.copy_(X[n]), n)


def one_label():
    label = torch.zeros((), dtype=torch.int64)
    return lambda n: (X[n], label.fill_(n % 7 == 0))


def one_dict():
    row = {}
    return lambda n: row.update(a=X[n], b=n) or row


def a_buffer_for_each_shard():
    """No two rows in a stretch of 300 have the same address, and NumPy writes unseen by torch."""
    buffer = np.empty((300, 3), np.float32)

    def item(n):
        buffer[:] = n // 200 * 1000 + np.arange(300)[:, None]
        return torch.from_numpy(buffer[n % 300]), n

    return item


def a_buffer_in_a_large_storage():
    buffer = torch.empty(LENGTH, 3)[:300].detach()

    def item(n):
        buffer[:] = n // 200 * 1000 + torch.arange(300.0)[:, None]
        return buffer[n % 300], n

    return item


def labels_for_each_shard():
    """Most labels are the same in every shard, so the first item of a run shows no change."""
    labels = torch.zeros(300, dtype=torch.int64)

    def item(n):
        labels.numpy()[::50] = n // 200
        return X[n], labels[n % 300]

    return item


ITEMS = {
    "labels for each shard": labels_for_each_shard,
    "a row that comes twice": lambda: lambda n: (X[n // 2], Y[n]),
    "tuples": lambda: lambda n: (X[n], Y[n]),
    "dicts": lambda: lambda n: {"b": f"row {n}", "a": X[n, 0], "unused": None},
    "matrices and flags": lambda: lambda n: (X[n].reshape(1, 3), Y[n] % 2 == 0),
    "types that change": lambda: lambda n: (X[n], Y[n] if n % 400 else X[n, 0]),
    "ragged": lambda: lambda n: (X[n, : 3 - (n > 500)], float("nan")),
    "gradients": lambda: lambda n: (X[n].clone().requires_grad_(), [n]),
    "one buffer": one_buffer,
    "one label": one_label,
    "one dict": one_dict,
    "a buffer for each shard": a_buffer_for_each_shard,
    "a buffer in a large storage": a_buffer_in_a_large_storage,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ITEMS)
def test_items_are_copied_as_they_come(kind):
    assert rows(Items(ITEMS[kind]()), ["a", "b"]) == wanted(ITEMS[kind](), ("a", "b"))


@pytest.mark.parametrize("kind", ["one buffer", "one label", "one dict"])
def test_getitems_is_passed_over_if_its_items_share_a_buffer(kind):
    assert rows(Batched(ITEMS[kind]()), ["a", "b"]) == wanted(ITEMS[kind](), ("a", "b"))


def test_large_items_after_small_ones_come_in_small_slices():
    dataset = Items(lambda n: {"x": np.zeros(1 if n < 700 else 1 << 17)})
    (fetch,) = MapStyle(dataset, None).pending
    block = Block({"\0index": np.arange(LENGTH)}, Origins.of(0, "", np.arange(LENGTH), 0))
    sizes = [outcome.block.nbytes for outcome in fetch.run_in_slices(block)]
    assert max(sizes) < 24e6 < sum(sizes) / 8


def test_each_item_of_an_ordinary_dataset_is_asked_for_once():
    dataset = Items(ITEMS["tuples"]())
    rows(dataset, ["a", "b"])
    assert dataset.single == list(range(LENGTH))


@pytest.mark.parametrize("kind", [Items, Batched])
def test_an_error_names_its_row_and_comes_after_the_rows_before(kind):
    source = fl.source(kind(lambda n: {"a": X[n], "n": next(m for m in [n] if m != 700)}))
    given = []
    with cut_by(LARGE), pytest.raises(fl.DataError, match="row 700 of the source: StopIteration"):
        given.extend(row["n"] for row in source.rows(workers=0))
    assert given == list(range(700))


@pytest.mark.parametrize(
    "wrap",
    [lambda d: d, lambda d: Subset(d, range(LENGTH)), lambda d: StackDataset(inner=d)],
    ids=["itself", "Subset", "StackDataset"],
)
def test_getitems_is_used_where_it_exists(wrap):
    dataset = Batched(lambda n: {"a": X[n], "ids": [n, n]})
    assert rows(wrap(dataset)) == wanted(wrap(Batched(dataset.item)).__getitem__)
    assert len(dataset.single) < LENGTH / 20  # The last few rows of a task.


def test_getitems_is_passed_over_if_it_would_give_other_rows():
    class Doubled(Batched):
        def __getitem__(self, index):
            return {"n": 2 * index}

    class Collated(Items):
        def __getitems__(self, indices):
            return {"n": torch.tensor(indices)}

    def padded(batch):
        return {"ids": [[0] * max(batch["n"]) for _ in batch["n"]]}

    hub = datasets.Dataset.from_dict({"n": [n % 3 for n in range(LENGTH)]}).with_transform(padded)
    own = [kind(lambda n: {"n": n}) for kind in (Doubled, Collated)]
    for dataset in [*own, hub, Subset(hub, range(LENGTH))]:
        assert rows(dataset) == wanted(dataset.__getitem__)


@pytest.mark.slow
def test_processes_seed_each_row_of_a_dataset_that_has_getitems():
    class Noisy:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {"x": random.random()}  # Not torch, which each worker would have to import.

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    def run(size):
        with fl.Loader(fl.source(Noisy()), size, executor="processes", workers=1) as loader:
            return [x for batch in loader for x in batch["x"].tolist()]

    assert run(1) == run(20)


@pytest.mark.slow
def test_rows_that_wait_are_fetched_by_several_threads_at_once():
    running, counts = set(), []

    def item(n):
        running.add(threading.get_ident())
        time.sleep(0.002)
        counts.append(len(running))
        running.discard(threading.get_ident())
        return {"n": n}

    assert len(list(fl.source(Items(item)).rows(workers=4))) == LENGTH
    assert max(counts) > 2
