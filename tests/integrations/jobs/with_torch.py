"""What four ranks do for test_torch.py."""

import os
import warnings
from itertools import islice
from unittest import mock

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from integrations.jobs.diverging import by_rank, outcome
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import feedline as fl
from feedline.integrations.torch import check_digests, gather_state

NUMBERS = fl.source([{"n": n} for n in range(24)])
ENDLESS = NUMBERS.shuffle().filter(lambda row: True).repeat()


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


def whole_world(_):
    return numbers(fl.Loader(NUMBERS, 3))


def groups(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    choices = {"group": mesh.get_group("data"), "line": mesh["data"], "mesh": mesh}
    return {name: numbers(fl.Loader(NUMBERS, 6, group=group)) for name, group in choices.items()}


def outsiders(_):
    try:
        return fl.Loader(NUMBERS, 3, group=dist.new_group([1, 3])).rank
    except fl.ArgumentError as error:
        return str(error)


def checkpoint(folder):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    pipeline = NUMBERS.shuffle().filter(lambda row: True)
    saving = fl.Loader(pipeline, 2)
    before = numbers(islice(saving, 1))
    dcp.save({"loader": saving}, checkpoint_id=folder)
    loading = fl.Loader(pipeline, 4, group=pairs[dist.get_rank() // 2])
    dcp.load({"loader": loading}, checkpoint_id=folder)
    return {"before": before, "after": numbers(loading)}


def lanes(folder):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    saving = fl.Loader(ENDLESS, 2, lanes=4)
    numbers(islice(saving, 5))
    dcp.save({"loader": saving}, checkpoint_id=folder)
    loading = fl.Loader(ENDLESS, 4, lanes=4, group=pairs[dist.get_rank() // 2])
    dcp.load({"loader": loading}, checkpoint_id=folder)
    in_pair = gather_state(loading, pairs[dist.get_rank() // 2])
    after = numbers(islice(loading, 3))
    return {"gathered": gather_state(saving), "in_pair": in_pair, "after": after}


def digests(folder):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]

    def checked(loader, group=None):
        numbers(islice(loader, 2))
        return outcome(folder, lambda: check_digests(loader, group))

    return {
        "agreeing": checked(fl.Loader(ENDLESS, 2)),
        "tensor-parallel": checked(fl.Loader(ENDLESS, 2, group=pair)),
        "lanes": checked(fl.Loader(ENDLESS, 2, lanes=4)),
        "filter": checked(fl.Loader(by_rank(NUMBERS), 2)),
        "seed": checked(fl.Loader(ENDLESS, 2, seed=int(dist.get_rank() == 1))),
        "pairs": checked(fl.Loader(by_rank(NUMBERS), 2, group=pair), pair),
    }


def dataloader_workers(_):
    warnings.simplefilter("ignore", fl.FeedlineWarning)
    return numbers(DataLoader(fl.Loader(NUMBERS, 3), batch_size=None, num_workers=2))


def spawned_worker(_):
    if dist.get_rank() != 3:  # Each spawn imports torch anew.
        return None
    with mock.patch.dict(os.environ):  # As under `mp.spawn`, only the process group knows the rank.
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn"}
        return numbers(DataLoader(fl.Loader(NUMBERS, 3, group=dist.group.WORLD), **options))


FUNCTIONS = [
    whole_world,
    groups,
    outsiders,
    checkpoint,
    lanes,
    digests,
    dataloader_workers,
    spawned_worker,
]
