import gzip
import random
import struct
from itertools import chain, islice

import numpy as np
import pytest
from contract import LARGE, TINY, check_batches, check_contract, cut_by, job, random_cut

import feedline as fl

X, EOS = -100, 7


def documents(count=30, seed=0, longest=12):
    rng = random.Random(seed)
    return [
        [*(rng.randrange(8, 50_000) for _ in range(rng.randrange(longest))), EOS]
        for _ in range(count)
    ]


def flat(rows, dtype=np.uint16):
    return np.fromiter(chain.from_iterable(rows), dtype)


def megatron(folder, name, rows, width=2):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    file = MegatronTokenizedFile(str(folder), name, token_size=width)
    for ids in rows:
        file.write(ids)
    file.close()
    return {}


def datatrove(folder, name, rows, width=2, loss=None):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    options = {"save_loss_metadata": bool(loss), "token_size": width, "save_final_metadata": True}
    file = TokenizedFile(str(folder), f"{name}.ds", tokenizer_name_or_path="gpt2", **options)
    for ids in rows:
        file.write(ids, loss and np.array(list(map(loss, ids))))
    file.close()
    return {}


def nanogpt(folder, name, rows):
    flat(rows).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(b"not tokens")
    return {"dtype": "uint16"}


def llmc(folder, name, rows, magic=20240801, version=7, dtype=np.uint32):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(ids := flat(rows, dtype))
    (folder / f"{name}.bin").write_bytes(header.tobytes() + ids.tobytes())
    return {}


def olmo(folder, name, rows):
    flat(rows, np.uint32).tofile(folder / f"{name}.npy")
    ends = np.cumsum(list(map(len, rows)))
    lines = [f'{end - len(ids)},{end},"a, b",c.gz,1\n' for ids, end in zip(rows, ends, strict=True)]
    (folder / f"{name}.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return {"dtype": np.uint32}


def numpy(folder, name, rows):
    np.save(folder / name, flat(rows, ">i8"))
    return {}


WRITERS = {
    "megatron": megatron,
    "megatron int32": lambda *args: megatron(*args, width=4),
    "datatrove": datatrove,
    "datatrove uint32": lambda *args: datatrove(*args, width=4),
    "nanogpt": nanogpt,
    "llm.c": llmc,
    "llm.c uint16": lambda *args: llmc(*args, 20240520, 1, np.uint16),
    "olmo": olmo,
    "numpy": numpy,
}
INDEXED = ("megatron", "datatrove", "olmo")


def read(location, **options):
    return fl.read(location, format="tokens", **options)


def ids_of(pipeline):
    return [row["input_ids"] for row in pipeline.rows()]


def packed(rows, length, **options):
    """What windows must equal: `pack`, of one file's documents."""
    rows = [each if isinstance(each, dict) else {"input_ids": each} for each in rows]
    return list(fl.source(rows).pack(length, **{"pad_id": EOS} | options).rows())


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writers_files_give_their_documents_and_the_rows_of_pack(writer, tmp_path):
    first, second = documents(), documents(9, seed=1)
    WRITERS[writer](tmp_path, "a", first)
    options = WRITERS[writer](tmp_path, "b", second)
    indexed = writer.startswith(INDEXED)
    source = read(tmp_path, eos=None if indexed else EOS, **options)
    assert ids_of(source) == first + second
    assert not indexed or len(fl.Loader(source, 1)) == 39
    windows = read(tmp_path / "*", length=8, eos=EOS, shift=True, **options)
    assert list(windows.rows()) == packed(first, 8, shift=True) + packed(second, 8, shift=True)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("length", [1, 2, 5, 64, 1000])
def test_windows_are_the_rows_of_pack_wherever_documents_end(length, shift, tmp_path):
    rows = [*documents(seed=length, longest=5), [9, 9]]
    options = nanogpt(tmp_path, "a", rows) | {"length": length, "shift": shift}
    assert list(read(tmp_path, eos=EOS, **options).rows()) == packed(rows, length, shift=shift)
    as_one = packed([flat(rows).tolist()], length, shift=shift, pad_id=0)
    assert list(read(tmp_path, **options).rows()) == as_one


def test_a_real_megatron_pair_opens_by_any_of_its_names(samples):
    prefix = samples / "megatron/ag_news_prompt_inputs_document"
    rows = ids_of(read(prefix))
    assert len(rows) == 100
    assert flat(rows, np.int32).tobytes() == prefix.with_suffix(".bin").read_bytes()
    for name in (prefix.parent, f"{prefix}.bin", f"{prefix}.idx", f"{prefix}*", [prefix]):
        assert ids_of(read(name)) == rows


def test_a_megatron_document_may_be_several_sequences_or_none(tmp_path):
    flat([[1, 2], [3], [4, 5]]).tofile(tmp_path / "a.bin")
    index = struct.pack("<9sQBQQ3i3q4q", b"MMIDIDX", 1, 8, 3, 4, 2, 1, 2, 0, 4, 6, 0, 2, 2, 3)
    for modes in (b"", bytes(3)):
        (tmp_path / "a.idx").write_bytes(index + modes)
        assert ids_of(read(tmp_path / "a")) == [[1, 2, 3], [], [4, 5]]


def test_the_rows_of_an_array_are_documents(tmp_path):
    np.save(tmp_path / "a", np.arange(6, dtype=np.uint8).reshape(2, 3))
    assert ids_of(read(tmp_path)) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("shift", [False, True])
def test_tokens_that_a_loss_file_masks_get_no_loss(shift, tmp_path):
    first, second = documents(), documents(4, seed=1)
    datatrove(tmp_path, "a", first, loss=lambda token: token % 3 > 0)
    datatrove(tmp_path, "b", second, width=4)
    masked = [{"input_ids": ids, "loss_mask": [token % 3 > 0 for token in ids]} for ids in first]
    windows = read(tmp_path, length=6, eos=EOS, shift=shift)
    assert list(windows.rows()) == packed(masked, 6, shift=shift) + packed(second, 6, shift=shift)
    both = read(tmp_path, eos=EOS).pack(6, shift=shift)
    assert list(both.rows()) == packed(masked + second, 6, shift=shift)


@pytest.mark.parametrize(
    ("tail", "rows", "event", "words"),
    [
        ("pad", [[1, 0], [2, 3], [4, 0], [5, 6]], "padded", "2 of them padded"),
        ("drop", [[2, 3], [5, 6]], "dropped", "2 tokens dropped"),
    ],
)
def test_the_tail_of_each_file_is_padded_or_dropped_and_counted(tail, rows, event, words, tmp_path):
    for name, ids in zip("abcd", ([1], [2, 3, 4], [], [5, 6]), strict=True):
        nanogpt(tmp_path, name, [ids])
    windows = read(tmp_path, dtype="uint16", length=2, tail=tail)
    loader = fl.Loader(windows, 9)
    assert [batch["input_ids"].tolist() for batch in loader] == [rows]
    assert loader.stats().total(event) == 2
    assert words in windows.explain()


def sources(folder):
    """One of each kind, over files of several types, one of which is empty."""
    for name, rows in zip("abc", (documents(14), [], documents(9, seed=1)), strict=True):
        megatron(folder / "indexed", name, rows, width=4 if name == "c" else 2)
    llmc(folder, "a", [*documents(14), [8, 9]])
    nanogpt(folder, "b", [])
    numpy(folder, "c", documents(9, seed=1))
    return {
        "by index": read(folder / "indexed"),
        "by eos": read([folder / "a.bin", folder / "c.npy"], eos=EOS),
        "windows": read(folder / "indexed", length=5, eos=EOS, shift=True),
    }


KINDS = ["by index", "by eos", "windows"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(kind, tmp_path):
    source = sources(tmp_path)[kind]
    check_contract(source, resumes=4)
    check_contract(source.shuffle(8).map(dict), list(source.rows()), processes=True, resumes=4)
    check_batches(source.shuffle(), 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_lanes_hold_each_row_once_on_any_number_of_ranks(kind, tmp_path):
    source = sources(tmp_path)[kind]
    endless = source.shuffle().repeat()
    alone, _ = job(endless, 4, 1, 4, 30)
    assert job(endless, 4, 2, 2, 30)[0] == alone
    assert len(set(chain.from_iterable(alone))) == len({str(row) for row in source.rows()})


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["megatron", "datatrove", "llm.c"])
def test_a_shuffle_of_many_fragments_holds_each_document_once(writer, tmp_path):
    rows = documents(300, longest=400) + documents(3, longest=60_000) + documents(900, longest=3)
    WRITERS[writer](tmp_path, "a", rows)
    source = read(tmp_path, eos=EOS).shuffle("200kB")
    for cut in (LARGE, random_cut(0)):
        with cut_by(cut):
            found = ids_of(source)
        assert found != rows
        assert sorted(found) == sorted(rows)


def test_a_fragment_may_start_at_any_byte(tmp_path):
    from feedline.io.formats.base import Fragment

    llmc(tmp_path, "a", rows := [[EOS], [EOS], *documents(4, longest=4), [9]])
    source = read(tmp_path, eos=EOS)._op.source
    (file,) = source.files
    for size in (1, 3, 4, 9, 30):
        fragments = [Fragment(file, at, at + size) for at in range(1000, file.size, size)]
        chunks = (source._format.chunks(each, iter([5] * 99), None) for each in fragments)
        found = [chunk().data["input_ids"].to_pylist() for chunk in chain.from_iterable(chunks)]
        assert list(chain.from_iterable(found)) == rows


@pytest.mark.parametrize("kind", KINDS)
def test_an_origin_is_a_file_and_a_row_of_it(kind, tmp_path):
    source = sources(tmp_path)[kind]
    options = {"eos": EOS} | ({"length": 5} if kind == "windows" else {})
    loader = fl.Loader(source.shuffle(), 4, collate=list)
    origins = loader.origin(1)
    for row, (origin,) in zip(list(loader)[1], origins, strict=True):
        assert ids_of(read(origin.file, **options))[origin.row] == row["input_ids"]


def test_windows_of_a_huge_file_are_permuted_whole_and_a_rank_reads_only_its_own(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(100 << 30)
    windows = read(tmp_path, dtype="uint16", length=1024).shuffle()
    with fl.Loader(windows, 64, rank=3, world_size=8, workers=0) as loader:
        assert len(loader) == (50 << 20) // 512
        next(iter(loader))
        assert loader.stats().bytes_read == 64 * 2048
        eighths = {origin.row * 8 // (50 << 20) for (origin,) in loader.origin(0)}
    assert len(eighths) == 8


def test_a_rank_reads_only_its_share_of_indexed_documents(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint16, (32_768, 1024)).flush()
    loader = fl.Loader(read(tmp_path).shuffle(), 64, rank=1, world_size=8, workers=0)
    assert len(list(loader)) == 64
    assert 8 << 20 <= loader.stats().bytes_read < 10 << 20


def test_lengths_come_from_the_index_alone(tmp_path):
    datatrove(tmp_path, "a", rows := documents(longest=500))
    loader = fl.Loader(read(tmp_path, columns=["input_ids", "length"]).select("length"), 30)
    assert [batch["length"].tolist() for batch in loader] == [list(map(len, rows))]
    assert loader.stats().bytes_read == 8 * 30


@pytest.mark.slow
def test_token_files_mix_with_raw_text(tmp_path):
    nanogpt(tmp_path, "a", rows := documents())
    text = fl.source([{"text": "some words"}] * 9).tokenize("bytes")
    stored = read(tmp_path, dtype="uint16", eos=EOS)
    found = flat(ids_of(fl.concat([stored, text]).pack(8))).tolist()
    assert found[: len(flat(rows)) + 10] == [*flat(rows), *b"some words"]
    windows = read(tmp_path, dtype="uint16", eos=EOS, length=8, shift=True)
    mix = fl.sample([windows.shuffle(), text.pack(8, shift=True)], [1, 1], until="once")
    check_contract(mix, [*windows.rows(), *text.pack(8, shift=True).rows()], resumes=3)
    check_batches(mix, 4, cuts=[TINY], varlen=True)
    with pytest.raises(fl.ArgumentError, match="are shifted, but those of '1' are not"):
        fl.concat([windows, text.pack(8)])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "http"])
def test_files_on_a_server_give_the_same_stream(scheme, tmp_path, server):
    folder = server.folder / tmp_path.name
    megatron(folder, "a", documents())
    datatrove(folder, "b", documents(seed=1), loss=lambda token: token % 2)
    root = f"{server.url}/" if scheme == "http" else f"{scheme}://"
    names = [f"{root}{folder.name}/{name}" for name in ("a", "b.ds")]
    for location in [names] if scheme == "http" else [names, f"{root}{folder.name}"]:
        for options in ({}, {"length": 8, "eos": EOS, "shift": True}):
            remote = read(location, storage_options=server.options(scheme), **options)
            assert list(remote.shuffle().rows()) == list(read(folder, **options).shuffle().rows())


def test_from_a_bucket_a_rank_fetches_its_own_windows_and_neighbours_together(tmp_path, server):
    (folder := server.folder / tmp_path.name).mkdir()
    nanogpt(folder, "a", [range(8000)])
    options = {"storage_options": server.options("s3"), "dtype": "uint16", "length": 100}
    windows = read(f"s3://{folder.name}/a.bin", **options)
    for pipeline, most in ((windows.shuffle(), 20), (windows, 1)):
        server.requests()
        loader = fl.Loader(pipeline, 20, rank=1, world_size=4)
        assert len(list(loader)) == 1
        seen = server.requests()
        assert sum(each.size for each in seen) == loader.stats().bytes_read == 4000
        assert len(seen) <= most


def test_a_state_and_a_cache_belong_to_the_arguments(tmp_path):
    nanogpt(tmp_path, "a", documents())
    options = {"dtype": "uint16", "length": 4}
    loader = fl.Loader(read(tmp_path, **options), 2)
    list(islice(loader, 2))
    with pytest.raises(fl.StateError):
        fl.Loader(read(tmp_path, dtype="uint16", length=5), 2).load_state_dict(loader.state_dict())
    for change in ({}, {"eos": EOS}, {"shift": True}, {"tail": "drop"}, {"dtype": "uint8"}):
        windows = read(tmp_path / "a.bin", **options | change)
        assert list(windows.cache(tmp_path / "cache").rows()) == list(windows.rows())


@pytest.mark.parametrize("options", [{}, {"eos": EOS}, {"length": 4}])
def test_a_run_can_go_on_after_a_file_was_added(options, tmp_path):
    write = llmc if "eos" in options else megatron
    write(tmp_path, "b", documents())
    before = fl.Loader(read(tmp_path, **options).shuffle(), 5, collate=list)
    seen, state = next(iter(before)), before.state_dict()
    write(tmp_path, "a", documents(9, seed=1))
    after = fl.Loader(read(tmp_path, **options).shuffle(), 5, collate=list)
    with pytest.warns(fl.FeedlineWarning):
        after.load_state_dict(state, strict=False)
    seen += chain.from_iterable(after)
    assert sorted(map(str, seen)) == sorted(map(str, read(tmp_path, **options).rows()))


def test_a_folder_of_splits_warns_unless_one_is_chosen(tmp_path):
    nanogpt(tmp_path, "train", [[1, 2]])
    options = nanogpt(tmp_path, "val", [[3, 4]]) | {"length": 2}
    with pytest.warns(fl.FeedlineWarning, match="splits 'train', 'validation', and all are read"):
        read(tmp_path, **options)
    assert ids_of(read(tmp_path, split="train", **options)) == [[1, 2]]
    assert ids_of(read(tmp_path, split="val", **options)) == [[3, 4]]


def test_token_files_add_no_rows_to_a_folder_of_another_format(tmp_path):
    numpy(tmp_path, "b", documents())
    (tmp_path / "a.txt").write_text("line\n")
    with pytest.warns(fl.FeedlineWarning, match="b.npy' in no known format"):
        assert list(fl.read(tmp_path).rows()) == [{"text": "line"}]
    stored = np.load(tmp_path / "b.npy").tolist()
    assert [row["array"] for row in fl.read(tmp_path / "b.npy").rows()] == stored


def changed(at, data):
    return lambda old: old[:at] + data + old[at + len(data) :]


DAMAGE = [
    ("megatron", "a.idx", changed(0, b"TNTIDX\0\0"), "a.idx is in Megatron's older layout"),
    ("megatron", "a.idx", changed(0, b"?"), "a.idx is damaged.* MMIDIDX"),
    ("megatron", "a.idx", changed(9, b"\2"), "a.idx has version 2"),
    ("megatron", "a.idx", changed(17, b"\6"), "a.idx has the type 6"),
    ("megatron", "a.idx", changed(17, b"\4"), "a.idx is damaged.* does not fit"),
    ("megatron", "a.idx", changed(25, b"\xff"), "a.idx is damaged.* should have"),
    ("megatron", "a.idx", lambda old: old[:-8], "a.idx is damaged.* should have"),
    ("megatron", "a.idx", changed(34 + 4 * 9, b"\x63"), "a.idx is damaged.* does not fit"),
    ("megatron", "a.idx", changed(34 + 12 * 30 + 8 * 9, b"\1"), "a.idx is damaged.* out of order"),
    ("megatron", "a.bin", lambda old: old[:-2], "a.idx is damaged, or is not that of .*a.bin"),
    ("datatrove", "a.ds", lambda old: old + old, "a.ds.index is damaged.* ends at token"),
    ("datatrove", "a.ds.index", changed(40, b"\0"), "a.ds.index is damaged.* out of order"),
    ("datatrove", "a.ds.metadata", lambda _: b"gpt2|3\n", "a.ds.metadata gives '3'"),
    ("llm.c", "a.bin", lambda old: old[:-4], "header of .*a.bin states"),
    ("llm.c", "a.bin", changed(4, b"\2"), "a.bin is of llm.c, in the unknown version 2"),
    ("llm.c", "a.bin", changed(0, struct.pack("<i", 20240522)), "a.bin holds llm.c's evaluation"),
    ("llm.c", "a.bin", changed(1031, b"\xff"), "a.bin holds .* no token's id"),
    ("nanogpt", "a.bin", lambda old: old[:-1], "a.bin has .* no whole number of uint16"),
    ("olmo", "a.csv.gz", lambda old: old[:-20], "a.csv.gz is damaged"),
    ("olmo", "a.npy", lambda old: old[:-4], "a.csv.gz is damaged.* end to end"),
    ("numpy", "a.npy", lambda old: old.replace(b">i8", b">f8"), "a.npy holds >f8"),
    ("numpy", "a.npy", changed(12, b"'"), "a.npy: its NumPy header cannot be read"),
]


@pytest.mark.parametrize(("writer", "name", "change", "message"), DAMAGE)
def test_damage_is_refused_by_name(writer, name, change, message, tmp_path):
    options = WRITERS[writer](tmp_path, "a", documents())
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(fl.DataError, match=message):
        list(read(tmp_path, eos=EOS, **options).rows())


def test_ids_of_the_wrong_width_are_refused_in_windows_too(tmp_path):
    nanogpt(tmp_path, "a", [[1, 2], [3, 40_000]])
    with pytest.warns(fl.FeedlineWarning, match="look like uint16"):
        windows = read(tmp_path, dtype="uint32", length=2)
    with pytest.raises(fl.DataError, match=r"a\.bin holds 2,621,440,003.* probably not uint32"):
        list(windows.rows())


def test_halves_of_ids_draw_a_warning(tmp_path):
    olmo(tmp_path, "a", documents())
    with pytest.warns(fl.FeedlineWarning, match="look like uint32"):
        read(tmp_path, dtype="uint16", length=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": None}, "a.bin has no header and no index .* Pass dtype="),
        ({"dtype": "float32"}, "dtype must be a type of integer"),
        ({"dtype": "words"}, "dtype must be a type of integer"),
        ({"length": None}, "a.bin has no index of its documents. Pass eos="),
        ({"length": 0}, "length must be an integer of at least 1"),
        ({"eos": 70_000}, "eos is 70000, which is no id that the uint16"),
        ({"length": None, "shift": True}, "'shift' is for rows of one length"),
        ({"length": 999, "tail": "drop"}, "the longest file has"),
        ({"index": "a.index"}, "'index' is not for format=\"tokens\""),
        ({"encoding": "utf-8"}, "'encoding' has no effect"),
        ({"columns": ["text"]}, "there is no column 'text'"),
        ({"format": None}, "'dtype', 'length' is for token files"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, tmp_path):
    nanogpt(tmp_path, "a", documents())
    with pytest.raises(fl.ArgumentError, match=message):
        fl.read(tmp_path, **{"format": "tokens", "dtype": "uint16", "length": 4} | options)


def test_a_type_that_the_file_contradicts_and_an_eos_that_never_comes_are_refused(tmp_path):
    numpy(tmp_path, "a", [range(100, 40_000)])
    with pytest.raises(fl.ArgumentError, match=r"dtype is uint16, but .* known to hold int64"):
        read(tmp_path, dtype="uint16", length=4)
    with pytest.raises(fl.DataError, match=r"a\.npy has no token 7 in"):
        read(tmp_path, eos=EOS, max_record_bytes=1000)


def test_a_row_of_an_array_is_not_labelled_with_the_next(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2, 3], [4, 5, 6]]))
    rows = fl.read(tmp_path, format="tokens", length=3, shift=True).rows()
    assert [row["labels"] for row in rows] == [[2, 3, X], [5, 6, X]]


def test_files_that_are_plainly_no_tokens_are_not_read_as_such(tmp_path):
    def read(path):
        return fl.read(path, format="tokens", dtype="uint16", length=2)

    np.array([8, 9], np.uint16).tofile(tmp_path / "part-0.npy")
    np.ones(2, bool).tofile(tmp_path / "part-0-label_mask.npy")
    with pytest.warns(fl.FeedlineWarning, match="label_mask.npy' are not named like token files"):
        assert read(tmp_path).count() == 1
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234567\n"
    for name, message in (("a.bin", "Git LFS pointer"), ("a.jsonl", "holds json")):
        (tmp_path / name).write_text(pointer if name == "a.bin" else "{}")
        with pytest.raises(fl.DataError, match=message):
            read(tmp_path / name)


def test_an_olmo_file_that_was_cut_to_nothing_is_refused(tmp_path):
    options = olmo(tmp_path, "a", documents())
    (tmp_path / "a.npy").write_bytes(b"")
    with pytest.raises(fl.DataError, match=r"a\.npy has no tokens, but .*a\.csv\.gz lists"):
        read(tmp_path, **options)
    olmo(tmp_path, "a", [])
    assert ids_of(read(tmp_path, **options)) == []
