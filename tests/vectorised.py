"""Steps that see whole columns. What they give shows the columns that they were given."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import feedline as fl

X, WORD, LANG = pc.field("x"), pc.field("word"), pc.field("meta", "lang")


def numpy_types(batch):
    seen = str([(name, str(values.dtype)) for name, values in batch.items()])
    return batch | {"seen": [seen] * len(batch["id"])}


def arrow_types(table):
    seen = str([(field.name, str(field.type)) for field in table.schema])
    seen = seen.replace("element:", "item:")  # To Arrow, these are one type.
    return dict(zip(table.column_names, table.columns, strict=True)) | {"seen": [seen] * len(table)}


def narrowed(batch):
    """Its result has several types in one task."""
    kind = np.float32 if "x" in batch and batch["x"].dtype == np.float64 else np.int16
    return batch | {"narrow": batch["id"].astype(kind)}


def filled(row):
    """After a function, the plan's types are only hints."""
    return dict.fromkeys(["x", "word", "meta", "n"]) | row


def with_ids(row):
    ids = [row["id"] % 50, 1, 2][: row["id"] % 4]
    forms = [ids, np.array(ids, np.uint8), [float(n) for n in ids], [n > 0 for n in ids]]
    return {"input_ids": forms[row["id"] // 4 % 4]}


def encoded(pipeline):
    encoder = pipeline.fit(fl.Scale("x"), fl.Categories(["word", "flag"]), workers=0)
    return pipeline.map_batches(encoder)


EXPRESSIONS = {
    "division": (X / 2 > 1.2) | X.is_null(),
    "text": (pc.utf8_length(WORD) > 1) | (pc.field("n") == 60),
    "nested": (LANG == "en") | (pc.field("meta", "k") > 0) | pc.field("meta").is_null(),
    "set": ~WORD.isin(pa.array(["a"])) & ~pc.starts_with(pc.coalesce(LANG, "?"), "d"),
}
STEPS = {
    **{name: lambda p, e=each: p.filter(e) for name, each in EXPRESSIONS.items()},
    "numpy": lambda p: p.map_batches(numpy_types, rowwise=True, batch_rows=5),
    "arrow": lambda p: p.map_batches(arrow_types, rowwise=True, format="arrow"),
    "narrowed": lambda p: p.map_batches(narrowed, rowwise=True),
    "runs": lambda p: p.map_batches(numpy_types, batch_rows=4),
    "split by": lambda p: p.split([0.8, 0.2], by="x")[0],
}
