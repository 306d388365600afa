"""The quick ways to gather rows give what the plain way does."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


def stored(table, folder, group_rows):
    table = table.append_column("n", pa.array(range(len(table))))
    pq.write_table(table, folder / "table.parquet", row_group_size=group_rows)
    return table, fl.read(folder).shuffle(len(table) // 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
@pytest.mark.parametrize("odd", ["", "twelve bytes", "thirteen byte", "é", None])
def test_long_strings_among_short_ones_survive_a_shuffle(tmp_path, kind, odd):
    texts = [odd if n % 7 == 0 else f"{n} é" * 900 for n in range(400)]
    table, shuffled = stored(pa.table({"text": pa.array(texts).cast(kind)}), tmp_path, 20)
    assert sorted(shuffled.rows(), key=lambda row: row["n"]) == table.to_pylist()


@pytest.mark.parametrize("batch_size", [1, 127, 300])
@pytest.mark.parametrize("times", [False, True])
def test_a_wide_table_keeps_each_columns_values_and_type(tmp_path, batch_size, times):
    rng, kinds = np.random.default_rng(0), ["i1", "f2", "u2", "f4", "i4", "f8", "u8", "u1"]
    columns = {kind: rng.uniform(0, 100, 900).astype(kind) for kind in kinds}
    extra = {"when": np.arange(900).astype("M8[ms]")} if times else {}
    _, shuffled = stored(pa.table(columns | extra), tmp_path, 100)
    seen = []
    for batch in fl.Loader(shuffled, batch_size):
        assert list(batch) == [*columns, *extra, "n"]
        for name, values in columns.items():
            np.testing.assert_array_equal(batch[name], values[batch["n"]], strict=True)
            batch[name][:] = 0  # It is the user's own, so this changes no other column or batch.
        if times:
            assert batch["when"] == extra["when"][batch["n"]].tolist()
        seen += batch["n"].tolist()
    assert sorted(seen) == list(range(900)) != seen


class Blob(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.binary(), "tests.blob")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_long_cells_of_an_extension_type_survive_a_shuffle(tmp_path):
    cells = [b"%04d" % n * 500 for n in range(400)]
    pa.register_extension_type(Blob())
    try:
        _, shuffled = stored(pa.table({"x": Blob().wrap_array(pa.array(cells))}), tmp_path, 20)
        assert sorted(row["x"] for row in shuffled.rows()) == cells
    finally:
        pa.unregister_extension_type("tests.blob")
