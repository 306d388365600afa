"""`feedline.testing`, and further checks that only feedline's own steps need."""

import json
from itertools import islice

import feedline as fl
from feedline.runtime.prefetch import TaskSizes
from feedline.testing import (
    LARGE,
    TINY,
    check_contract,
    check_ranks,
    cut_by,
    joined,
    loader,
    plain,
    random_cut,
    stream,
)

__all__ = ["LARGE", "TINY", "check_contract", "check_ranks", "cut_by", "joined", "loader"]
__all__ += ["plain", "random_cut", "stream"]

ALONE = TaskSizes(task_rows=1, chunk_bytes=1, first_chunk_bytes=1)
"""Each row is a block and a task by itself, and so has no neighbour."""


def batches(pipeline, batch_size, limit=None, **options):
    """Comparable batches, in a Loader's own format."""
    with fl.Loader(pipeline, batch_size, workers=0, **options) as each:
        return list(map(plain, islice(each, limit)))


def check_batches(pipeline, batch_size, cuts=(LARGE, TINY), limit=None, **options):
    """A batch depends on its own rows alone, types included, wherever blocks are cut."""
    with cut_by(ALONE):
        alone = batches(pipeline, batch_size, limit, **options)
    for number, cut in enumerate(cuts):
        with cut_by(cut):
            memory = 1000 if number % 2 else None
            assert batches(pipeline, batch_size, limit, memory=memory, **options) == alone


def job(pipeline, lanes, world_size, batch_size, steps, states=None):
    """The rows of each step, and every rank's state after the last."""
    ranks = [
        loader(pipeline, batch_size, lanes=lanes, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for each in ranks if states else ():
        each.load_state_dict(json.loads(json.dumps(states)))
    shares = zip(*(list(islice(each, steps)) for each in ranks), strict=True)
    return [sorted(joined(step)) for step in shares], [each.state_dict() for each in ranks]
