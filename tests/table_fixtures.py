"""Fixtures for the tests of trees, encoders and shards."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

CITIES = np.array(["Oslo", "Lima", "Kyiv", "Accra", "Pune"])


@pytest.fixture(scope="session")
def houses():
    """Makes a table in which two numbers, one of them with gaps, and a category set the price."""

    def make(rows, seed=0):
        rng = np.random.default_rng(seed)
        area, age = rng.normal(size=(2, rows))
        city, unknown = rng.integers(len(CITIES), size=rows), rng.random(rows) < 0.1
        price = 3 * area + np.where(unknown, 2, -age) + 2 * (city % 3) + rng.normal(size=rows)
        age = pa.array(age, mask=unknown)
        return pa.table({"area": area, "age": age, "city": CITIES[city], "price": price})

    return make


@pytest.fixture
def stored(tmp_path_factory):
    """Writes each table to a Parquet file, and gives the pipeline that reads them."""

    def write(*tables):
        folder = tmp_path_factory.mktemp("tables")
        for index, table in enumerate(tables):
            pq.write_table(table, folder / f"part-{index}.parquet", row_group_size=300)
        return fl.read(folder)

    return write
