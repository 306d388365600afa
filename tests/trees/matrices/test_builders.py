"""Builders as plug-ins. Without a GPU, a simulated device shows which columns cross to it."""

import sys
import types

import numpy as np
import pyarrow as pa
import pytest
import xgboost

import feedline as fl
from feedline.trees import cuda
from feedline.trees.matrices import builders

NO_GPU = cuda._problem("0")


class Simulated(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that, like CuPy's, reaches the host only through `get`."""

    __cuda_array_interface__ = None
    uploaded, downloaded = [], []

    def __init__(self, hidden):
        self.hidden = hidden
        self.shape, self.ndim, self.dtype = hidden.shape, hidden.ndim, hidden.dtype
        self.nbytes = hidden.nbytes

    @classmethod
    def asarray(cls, array):
        if not isinstance(array, cls):
            cls.uploaded.append(array.size)
        return array if isinstance(array, cls) else cls(np.array(array))

    def get(self):
        self.downloaded.append(self.hidden.size)
        return self.hidden

    def __array__(self, *args, **options):
        raise TypeError("an implicit copy to the host")

    def __array_function__(self, function, kinds, args, options):
        return on_simulated(function, *args, **options)

    def __array_ufunc__(self, function, method, *args, **options):
        return on_simulated(function, *args, **options)

    def __getattr__(self, name):
        if name not in ("any", "argmax", "copy", "reshape"):
            raise AttributeError(name)
        return lambda *args, **options: on_simulated(getattr(self.hidden, name), *args, **options)

    def __len__(self):
        return len(self.hidden)

    def __getitem__(self, index):
        return Simulated(self.hidden[index])

    def __setitem__(self, index, values):
        self.hidden[index] = values if np.isscalar(values) else values.hidden


def on_simulated(function, *args, **options):
    def inner(value):
        if isinstance(value, list | tuple):
            return type(value)(map(inner, value))
        assert not isinstance(value, np.ndarray), "arrays of the host and the device were mixed"
        return value.hidden if isinstance(value, Simulated) else value

    result = function(*inner(args), **options)
    return Simulated(result) if isinstance(result, np.ndarray) else result


class SimulatedBuilder(cuda.CudaBuilder):
    """The GPU builder, up to the point where XGBoost would take the device's arrays."""

    device = "cpu"

    def check(self, device):
        pass

    def build(self, batches, settings):
        if settings.sparse:
            return super().build(batches, settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builders.Builder, "build", staticmethod(lambda batches, _: batches))
            uploaded = super().build(batches, settings)
        for _ in range(4):
            assert all(isinstance(batch.features, Simulated) for batch in uploaded)
        taken = [fl.trees.Batch(*(getattr(part, "hidden", part) for part in b)) for b in uploaded]
        return builders.CPU.build(taken, settings)


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    """Installs a package whose entry point is the simulated builder."""
    (tmp_path / "simulated-1.dist-info").mkdir()
    (tmp_path / "simulated-1.dist-info/METADATA").write_text("Name: simulated\nVersion: 1\n")
    entry = "[feedline.builders]\nsim = simulated:Builder\n"
    (tmp_path / "simulated-1.dist-info/entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    library = types.ModuleType("simulated")
    library.Builder, library.asarray = SimulatedBuilder, Simulated.asarray
    library.asnumpy = lambda array: array.get() if isinstance(array, Simulated) else array
    library.array, library.empty = np.copy, lambda *args: Simulated(np.empty(*args))
    monkeypatch.setitem(sys.modules, "simulated", library)
    monkeypatch.setitem(sys.modules, "cupy", library)
    monkeypatch.setattr(Simulated, "uploaded", [])
    monkeypatch.setattr(Simulated, "downloaded", [])
    builders._registered.cache_clear()
    yield
    builders._registered.cache_clear()
    builders._loaded.cache_clear()


def moved(pipeline, move, *names):
    return pipeline.map_batches(lambda b: b | {n: move(b[n]) for n in names}, batch_rows=64)


def dump(pipeline, **options):
    return fl.trees.train({}, pipeline, rounds=3, batch_rows=150, **options).booster.get_dump()


def test_a_plug_in_is_chosen_by_device_and_host_columns_are_uploaded_once(simulated, houses):
    data = fl.source(houses(400))
    assert dump(data, label="price", device="sim") == dump(data, label="price")
    assert (sum(Simulated.uploaded), Simulated.downloaded) == (400 * 3, [])


def test_a_plug_in_is_chosen_by_the_data_and_its_columns_never_touch_the_host(simulated, houses):
    data = fl.source(houses(400))
    there = moved(data, Simulated, "area", "age", "price")
    assert dump(there, label="price", missing=9) == dump(data, label="price")
    assert (sum(Simulated.uploaded), Simulated.downloaded) == (400, [])  # The cities' codes.


def test_ranking_on_a_device_brings_only_the_query_ids_to_the_host(simulated, searches):
    data, options = fl.source(searches(40)).shuffle(), {"label": "grade", "group": "query"}
    there = moved(data, Simulated, "query", "match", "noise", "grade")
    assert dump(there, **options) == dump(data, **options)
    assert (Simulated.uploaded, sum(Simulated.downloaded)) == ([], data.count())


@pytest.mark.slow
@pytest.mark.parametrize("group", [None, "query"])
def test_sparse_rows_in_external_memory_are_left_for_the_device_to_bin(simulated, tmp_path, group):
    def row(n):
        features = {"indices": [n % 5, 9], "values": [1, n % 7], "kind": "abc"[n % 3]}
        return features | {"query": n // 10, "y": n % 5 // 2 + n % 3}

    data = fl.source(list(map(row, range(400))))
    options = {"label": "y", "group": group, "features": ["kind", "indices", "values"]}
    paged = {"external_memory": True, "scratch": tmp_path / "pages", "device": "sim"}
    built = fl.trees.matrix(moved(data, Simulated, "y"), **options, **paged, batch_rows=150)
    assert type(built) is xgboost.DMatrix
    assert list((tmp_path / "pages").iterdir())
    options["evals"] = {"some": data.take(100)}
    assert dump(data, **options, **paged) == dump(data, **options)


class Series:
    """What cuDF's does: only numbers without nulls can become CuPy's."""

    def __init__(self, array):
        self.to_arrow, self.null_count = lambda: array, array.null_count
        is_number = pa.types.is_floating(array.type) or pa.types.is_integer(array.type)
        self.dtype = np.dtype(array.type.to_pandas_dtype() if is_number else object)

    @property
    def __cuda_array_interface__(self):
        raise TypeError("as for a categorical")

    def to_cupy(self, na_value=None):
        assert self.dtype.kind == "f" if self.null_count else self.dtype.kind in "if"
        array = self.to_arrow()
        return Simulated((array.fill_null(na_value) if self.null_count else array).to_numpy())


def test_cudf_columns_may_have_nulls_and_strings(simulated):
    n = np.arange(400)
    kinds = pa.array(np.array(["a", "b", "c"])[n % 3], mask=n % 11 == 0)
    columns = {"floats": pa.array(n % 7 / 2, mask=n % 5 == 0), "text": kinds}
    columns |= {"integers": pa.array(n % 4, mask=n == 70), "codes": kinds.dictionary_encode()}
    table = pa.table(columns | {"y": (n % 5 == 0) + n % 3 + n % 4 / 2})

    def as_cudf(batch):
        return {name: Series(table[name].take(batch["n"]).chunk(0)) for name in table.column_names}

    there = fl.source(pa.table({"n": n})).map_batches(as_cudf, batch_rows=64)
    assert dump(there, label="y") == dump(fl.source(table), label="y")
    assert Simulated.downloaded == []


def test_a_query_may_span_cudf_blocks_with_nulls_and_without(simulated):
    n = np.arange(400)
    table = pa.table({"x": pa.array(n % 4, mask=n == 70), "query": n // 10, "y": n % 4 // 2})

    def as_cudf(batch):
        return {name: Series(table[name].take(batch["n"]).chunk(0)) for name in table.column_names}

    there = fl.source(pa.table({"n": n})).map_batches(as_cudf, batch_rows=64)
    options = {"label": "y", "group": "query", "rounds": 3, "batch_rows": 32}
    found, wanted = (fl.trees.train({}, each, **options) for each in (there, fl.source(table)))
    assert found.booster.get_dump() == wanted.booster.get_dump()


def test_features_that_end_up_on_the_host_are_predicted_there(simulated):
    n = np.arange(60)
    given = {"indices": [[k % 3] for k in range(60)], "values": [[1.0]] * 60, "margin": n / 7}
    data = fl.source(given | {"y": n % 3 + n / 7})
    model = fl.trees.train({}, data, label="y", base_margin="margin", rounds=3)
    there = given | {"margin": Simulated(given["margin"])}
    np.testing.assert_equal(model.predict(there), model.predict(given))


def test_a_missing_label_on_a_device_is_named(simulated, houses):
    with pytest.raises(fl.DataError, match="column 'age' is the label, but is not finite"):
        fl.trees.matrix(moved(fl.source(houses(99)), Simulated, "age"), label="age")


@pytest.mark.skipif(not NO_GPU, reason="there is a GPU")
def test_without_a_gpu_cuda_is_an_error_before_any_row_is_read(houses):
    data = fl.source(houses(3)).map(lambda row: 1 / 0)
    with pytest.raises(
        fl.ArgumentError, match=r"""device is 'cuda', but .* or pass device="cpu"."""
    ):
        fl.trees.matrix(data, label="price", device="cuda")
    for params in ({"device": "cuda:0"}, {"device": "gpu"}):
        with pytest.raises(fl.ArgumentError, match="device is 'cuda"):
            fl.trees.train(params, data, label="price")
