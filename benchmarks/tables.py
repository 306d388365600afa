"""Parquet, 4 million rows of 40 floats, shuffled in a window of 200,000, in batches of 4,096."""

from corpus import resized, table_folder
from harness import compare, measure, peer

WINDOW, BATCH = 200_000, 4096


def feedline(folder):
    import feedline as fl

    for batch in fl.Loader(fl.read(folder).shuffle(WINDOW), BATCH):
        yield len(batch["x39"])


@peer
def ray_data(folder):
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    ray.data.DataContext.get_current().enable_progress_bars = False
    data = ray.data.read_parquet(folder, shuffle="files")
    try:
        for batch in data.iter_batches(batch_size=BATCH, local_shuffle_buffer_size=WINDOW):
            yield len(batch["x39"])
    finally:
        ray.shutdown()


if __name__ == "__main__":
    folder = table_folder()
    results = compare("Tables", "rows", [feedline, ray_data], folder)
    assert results["feedline"].amount == results["ray_data"].amount
    large = measure(feedline, resized(folder, 160))
    print(f"\nTen times the data: {large.peak_mb:.0f} MB peak, {large.seconds:.1f} s.")
