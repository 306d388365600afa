"""Every constant that shapes the order of rows, by version.

Saved states, caches and journals rely on these, so a released version never changes. The defaults
of `OrderSpec` are order 1, and a later order replaces some of them.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class OrderSpec:
    version: int
    small_bytes: int | None = None
    """A plan without lanes that shuffles at most this many bytes has the rows of order 1."""
    by_bytes: bool = False
    """Whether sources are permuted in small fragments and sharded by bytes, and each rank gets a
    range of slots. Otherwise fragments are large, and fragments and slots are handed out in turn.
    """

    # Words that enter the hash, to keep each use of it apart from the others.
    seed_key: str = "seed"
    shuffle_key: str = "shuffle"
    mix_key: str = "mix"
    repeat_key: str = "repeat"
    groups_key: str = "groups"
    files_key: str = "files"
    fragments_key: str = "pieces"
    rows_key: str = "rows"
    rotation_key: str = "turn"
    shards_key: str = "shards"
    laps_key: str = "laps"
    resample_key: str = "resample"

    # Permutations. A Feistel network on a few bits mixes poorly, so short ones come from a sort.
    sorted_up_to: int = 4096
    feistel_rounds: int = 6

    # Windows. They start small and double, so that the first batch comes early.
    window_bytes: int = 48 << 20
    """The default shuffle window, divided among the sources."""
    row_overhead: int = 64
    first_window: int = 1024
    pack_window: int = 4096
    """The documents that `pack(mode="whole")` fits at a time."""
    first_pack_window: int = 512
    length_window: int = 8192
    """The rows that `batch_by_length` sorts at a time."""
    first_length_window: int = 1024
    bucket_window: int = 65536
    """The most rows that a bucket of `batch_by` waits to fill, unless it is given a window."""
    bucket_window_batches: int = 64
    """However large rows are, it waits for the rows of this many batches."""
    bucket_read_rows: int = 512

    # Windows under `by_bytes`. They have their full size from the start.
    window_fragments: int = 1024
    """Fragments are cut so that the default window, or one that is given, holds this many."""
    strata: int = 1024
    """A window is cut into this many parts, which take turns. A power of two."""
    lap_orders: int = 64
    """The number of different orders in which the strata take their turns."""
    disk_part_bytes: int = 64 << 20
    """A window on disk is shuffled in parts of at least this size."""
    disk_read_bytes: int = 128 << 10
    """Parts are made larger if reads from the disk would otherwise be shorter than this."""
    disk_window_margin: int = 4
    """A window on disk that seems to hold all the data takes this many times its rows."""

    # Mixes. The tasks are those that rebuild the windows in hand after a change of weights.
    round_rows: int = 1024
    replay_task_rows: int = 256
    replay_task_growth: int = 4
    replay_media_bytes: int = 32 << 20

    # Lanes.
    lanes_a_window: int = 8
    """The default window is divided among at most this many lanes."""
    fragments_a_group: int = 8
    """A group of lanes needs this many fragments, unless all groups get equally many."""
    fragments_a_shard: int = 16
    """Under `by_bytes`, a file is never divided if a shard is at least this many times as large."""
    shard_excess: float = 0.1
    """A shard may have this much more than its share, to keep a compressed file whole."""

    # Fragments: what a source can read by itself.
    text_fragment_bytes: int = 8 << 20
    least_fragment_bytes: int = 32 << 10
    most_fragment_bytes: int = 1 << 20
    """The largest fragment of text that is shuffled under `by_bytes`."""
    arrow_fragment_bytes: int = 4 << 20
    """Small batches are joined up to this size. Under `by_bytes`, those over twice it are cut."""
    arrow_column_bytes: int = 8 << 10
    """A piece of a batch has at least this much for each column."""
    shard_fragment_rows: int = 16
    shard_column_bytes: int = 32 << 10
    """An extension is asked for at least so much at a time, up to `most_fragment_bytes`."""
    zip_fragment_bytes: int = 1 << 20
    cache_fragment_bytes: int = 128 << 10
    """About what a disk reads ahead."""
    table_group_files: int = 128
    """Table files are taken this many at a time, so that starting needs only their footers."""
    most_table_group_files: int = 1024
    table_group_windows: int = 8
    """Under `by_bytes`, a group of small files grows to hold this many windows."""
    short_footer_fragments: int = 16
    """With an index, any number of files with up to this many fragments each are one group."""

    # Interleave slots: the places that a source reads at once when a shuffle follows.
    max_slots: int = 64
    max_compressed_slots: int = 16
    window_bytes_a_slot: int = 1 << 20
    window_bytes_a_costly_slot: int = 8 << 20
    """Replaces `window_bytes_a_slot` under `by_bytes` for zstd, xz and bz2, whose decoders are
    large."""
    partition_slots: int = 4
    few_table_slots: int = 16
    few_table_slots_bytes: int = 512 << 20
    """A table gets up to `few_table_slots` if its open fragments then hold at most this."""
    many_table_slots_bytes: int = 80 << 20
    """It gets more slots only if they hold at most this."""
    table_fragments_a_slot: int = 4
    """A fragment that two slots share is read twice, so more slots want several each."""
    table_slots_multiple: int = 8
    """Slots come in multiples of this, so that the usual world sizes give each rank whole slots."""

    # Estimates of size. They depend on the data alone, and never decide how much memory is held.
    sample_files: int = 4
    sample_bytes: int = 128 << 10
    """The bytes sampled from each of those files of text, and the size of their chunks."""
    table_sample_files: int = 16
    sample_rows: int = 64
    """The rows sampled from a source in Python."""
    compression_ratio: int = 4
    token_bytes: int = 4
    group_rows: int = 16
    """A guess at the rows in a group of `batch_by_length`."""
    tree_row_bytes: int = 64
    """A row of a folder tree. The length of its path would change when the data is moved."""
    dataset_row_bytes: int = 64 << 10
    """An item of a map-style dataset cannot be measured: it may be cropped at random."""
    zip_row_overhead: int = 256
    arrow_measured_batches: int = 8
    parquet_column_bytes: int = 2 << 20
    """What an open column holds: a data page and a dictionary, as most writers size them."""
    parquet_measured_chunks: int = 1024
    """The sizes of a file's columns come from row groups that have about this many chunks."""
    parquet_offset_bytes: int = 4
    parquet_long_string: int = 64
    parquet_longest_statistic: int = 4096
    """Writers leave out a minimum or a maximum that is longer."""
    parquet_repetition: int = 4
    """A column of strings repeats itself if it decodes to this many times its pages."""

    def settled(self, *, small: bool) -> "OrderSpec":
        """The constants for one plan, once it is known whether that plan is `small`."""
        if small and self.small_bytes is not None:
            return replace(ORDER_1, version=self.version)
        return replace(self, small_bytes=None)


ORDER_1 = OrderSpec(version=1)
ORDER_2 = OrderSpec(
    version=2,
    small_bytes=ORDER_1.window_bytes,
    by_bytes=True,
    window_bytes=256 << 20,
    lanes_a_window=64,
    arrow_fragment_bytes=128 << 10,
    max_compressed_slots=128,
    window_bytes_a_slot=2 << 20,
)
ORDERS = {1: ORDER_1, 2: ORDER_2}
DEFAULT_ORDER = ORDER_2

# The rest decides each row's origin, its random numbers and its part of a split. Those are the
# same in every order.

RANDOM_SERIES = "random"
"""Steps of one series are numbered along the pipeline. The name and the number enter the hash."""
FUNCTION_SERIES = "function"
SPLIT_SERIES = "split"
DATASET_SERIES = "source"
PYTHON_FILE = "<source>"
"""The file name in the origins of rows that come from a Python object."""
PARTITION_FILE = "<partition {}>"
MODIN_ROWS = 1 << 16
"""The rows in a partition. Modin's own partitions depend on the number of CPUs."""
