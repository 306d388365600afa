"""Ranks that disagree on the stream, and what comes of it."""

from torch import distributed

import feedline as fl


def by_rank(pipeline, number=lambda row: row["n"]):
    """Rank 1 alone drops a row."""
    dropped = 1 if distributed.get_rank() == 1 else None
    return pipeline.filter(lambda row: number(row) != dropped)


def outcome(folder, run):
    """The error, if there is one, and the files that any rank has written."""
    try:
        run()
        error = None
    except fl.DataError as caught:
        error = str(caught)
    distributed.barrier()
    files = sorted(path.name for path in folder.rglob("*") if path.is_file())
    return {"error": error, "files": files}


def assert_refused(ranks):
    for rank in ranks:
        assert "no longer agree on the stream" in rank["error"]
        assert "rank 1 has" in rank["error"]
        assert rank["files"] == []
