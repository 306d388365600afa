"""Predicts taxi fares with XGBoost, from Parquet files that it makes up.

python examples/trees.py          # on this machine
python examples/trees.py ray      # on two Ray workers

At start-up, Ray itself asks cloud metadata addresses. `tests/offline.py` shows how to stop that.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl

SURCHARGES = {"airport": 12.0, "center": 3.0, "harbor": 1.5, "suburb": 0.0}


def write_trips(path: Path, seed: int, rows: int = 10_000) -> None:
    rng = np.random.default_rng(seed)
    zone = rng.choice(list(SURCHARGES), rows)
    distance, hour = rng.gamma(2, 2.5, rows), rng.integers(24, size=rows)
    fare = 3 + distance * np.where(hour < 6, 2.4, 1.8) + [SURCHARGES[each] for each in zone]
    columns = {
        "zone": zone,
        "hour": hour,
        "distance": pa.array(distance, mask=rng.random(rows) < 0.01),
        "fare": fare + rng.normal(size=rows),
    }
    pq.write_table(pa.table(columns), path)


def main(folder: Path, executor: str | None) -> None:
    for part in range(3):
        write_trips(folder / f"trips-{part}.parquet", seed=part)
    train, valid = fl.read(folder / "trips-*.parquet").split([0.9, 0.1])

    # "zone" becomes a categorical feature, and a null distance is a missing value.
    model = fl.trees.train(
        {"objective": "reg:squarederror", "max_depth": 4},
        train,
        label="fare",
        evals={"valid": valid},
        rounds=200,
        early_stopping=5,
        executor=executor,
        workers=2 if executor else 1,
    )
    error = model.history["valid"]["rmse"][model.rounds - 1]
    print(f"{model.rounds} rounds, validation RMSE {error:.2f}")

    model.save(folder / "fares.json")
    loaded = fl.trees.Model.load(folder / "fares.json")
    for trip in valid.take(3).map_batches(loaded, rowwise=True).rows():
        print(f"{trip['zone']:8} paid {trip['fare']:5.2f}, predicted {trip['prediction']:5.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1] if sys.argv[1:] else None)
