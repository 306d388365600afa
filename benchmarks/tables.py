"""Parquet, 4 million rows of 40 floats, shuffled in a window of 200,000, in batches of 4,096.

A first epoch is mostly start-up for Ray, which also reads much of the data before its first batch.
So rates are those of a second epoch, from its start to its end.
"""

from corpus import resized, table_folder
from harness import compare, measure, peer, released

WINDOW, BATCH = 200_000, 4096


def second_epoch(epoch, column="x39"):
    for _ in epoch():
        pass
    yield 0
    for batch in epoch():
        yield len(batch[column])


def feedline(folder, workers=None):
    import feedline as fl

    rows = fl.read(folder).shuffle(WINDOW)
    yield from second_epoch(fl.Loader(rows, BATCH, workers=workers).__iter__)


@peer
def ray_data(folder):
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.data.DataContext.get_current().enable_progress_bars = False
    data = ray.data.read_parquet(folder, shuffle="files")
    options = {"batch_size": BATCH, "local_shuffle_buffer_size": WINDOW}
    try:
        yield from second_epoch(lambda: data.iter_batches(**options))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    folder = table_folder()
    title = "Tables; the first batch is that of the second epoch"
    results = compare(title, "rows", [feedline, released(feedline), ray_data], folder)
    assert results["feedline"].amount == results["ray_data"].amount
    large = measure(feedline, resized(folder, 160))
    print(f"\nTen times the data: {large.peak_mb:.0f} MB peak, {large.seconds:.1f} s.")
