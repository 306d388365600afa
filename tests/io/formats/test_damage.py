"""Whatever is done to a file's bytes, reading gives rows, or an error that names the file."""

import random
import zipfile

import pytest
from format_files import COMPRESSORS, ENCODERS, people, read, tar, zipped

import feedline as fl

ROWS = people(9)
VALID = {
    **{name: encode(ROWS) for name, encode in ENCODERS.items()},
    **{
        f"jsonl.{name}": compress(ENCODERS["jsonl"](ROWS)) for name, compress in COMPRESSORS.items()
    },
    "txt": "one\ntwo\n".encode("utf-16"),
    "svm": b"1:2 qid:1 1:0.5 3:2 # note\n0:1 qid:2 2:1e3\n",
    "tar": tar([("é" * 60 + ".json", b'{"a": [1]}'), ("b.cls", b"1"), ("b.txt", b"x")])[:4608],
    "media.zip": zipped({"a/é.jpg": b"1" * 50, "b.jpg": b"2"}),
    "csv.zip": zipped({"a.csv": ENCODERS["csv"](ROWS)}, zipfile.ZIP_STORED),
}
ROUNDS = 25


def damaged(data, rng):
    at = rng.randrange(len(data))
    other = bytes([rng.choice([0, 0xFF, 0x7F, rng.randrange(256), rng.choice(data)])])
    rest = rng.choice([data[at + 1 :], data[at + 1 :], data[at:], data[at + 9 :], b""])
    return data[:at] + other + rest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("extension", VALID)
def test_damage_is_a_data_error(tmp_path, extension):
    rng, errors = random.Random(0), []
    for number in range(ROUNDS):
        path = tmp_path / f"{number}.{extension}"
        path.write_bytes(damaged(VALID[extension], rng))
        try:
            read(path)
        except fl.DataError as error:
            errors.append((path.name, str(error)))
    assert errors
    assert [message for name, message in errors if name not in message] == []
