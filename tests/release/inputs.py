"""The files that the golden pipelines read. Changing a byte of one voids what was recorded."""

from pathlib import Path

import pyarrow as pa

import feedline as fl
from release.writers import Text, gzipped, parquet, ppm, tarred, zipped, zstd


class Inputs:
    """Writes each set of files when it is first asked for."""

    def __init__(self, root):
        self.root = Path(root)

    def folder(self, name):
        folder = self.root / name
        if not folder.exists():
            for relative, data in FILES[name]():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (folder / relative).write_bytes(data)
        return folder

    def read(self, name, *, files=None, **options):
        """With `files`, only the first so many."""
        folder = self.folder(name)
        return fl.read(sorted(folder.iterdir())[:files] if files else folder, **options)


def noise(n):
    return (n * 2654435761 + 12345) % 2**32 >> 11


def text(n):
    """Longer in some files than in others, and further on in each, so that any sample differs."""
    return "w" * (noise(n) % 40 + n % 1000 // 4 + noise(n // 1000) % 150)


def jsonl(ids, text=text):
    return "".join(f'{{"id": {n}, "text": "{text(n)}"}}\n' for n in ids).encode()


def json_array(ids, text=text):
    return b"[" + b",\n".join(jsonl(ids, text).splitlines()) + b"]"


def indented(ids):
    return jsonl(ids).replace(b"{", b"{\n  ").replace(b"}", b"\n}")


def lines(ids, text=text):
    return "".join(f"{n} {text(n)}\n" for n in ids).encode()


def csv(ids, text=text, delimiter=","):
    return (f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{text(n)}\n" for n in ids)).encode()


def multiline_csv(ids, text=text):
    return csv(ids, lambda n: f'"a\n{text(n)}"')


def libsvm(ids, text=text):
    return "".join(f"{n} 1:1 {2 + n % 7}:0.5 # {text(n)}\n" for n in ids).encode()


def webdataset(ids):
    pairs = [[(f"{n}.cls", b"%d" % n), (f"{n}.txt", text(n).encode() * 4)] for n in ids]
    return tarred(member for pair in pairs for member in pair)


def arrow(ids, *, stream=False, rows=100, text=text):
    schema, sink = pa.schema({"id": pa.int64(), "text": pa.string()}), pa.BufferOutputStream()
    with (pa.ipc.new_stream if stream else pa.ipc.new_file)(sink, schema) as writer:
        for run in runs(ids, rows):
            writer.write_batch(pa.record_batch([list(run), list(map(text, run))], schema=schema))
    return sink.getvalue().to_pybytes()


def runs(ids, rows):
    return [ids[at : at + rows] for at in range(0, len(ids), rows)]


def files(suffix, write, count, rows, *, apart=1000, more=1):
    """Their names sort as 1, 10, 11, 2, and each has `more` rows than the one before."""

    def made():
        for n in range(count):
            yield f"{n}{suffix}", write(range(n * apart, n * apart + rows + n * more))

    return made


def table(text, count, rows, group, **spacing):
    return files(".parquet", lambda ids: parquet(runs(ids, group), text), count, rows, **spacing)


def of_length(length):
    value = "w" * length
    return lambda _: value


def one_large(suffix, write):
    """Three pieces, if its format can be entered midway."""
    return files(suffix, lambda ids: write(ids, of_length(7000)), 1, 2500)


def images():
    for n in range(150):
        width, height = [(24, 20), (32, 9), (10, 30)][n % 3]
        yield f"{['cat', 'Dog', 'ant 2', 'ant'][n % 4]}/{n}.ppm", ppm(width, height, n)


def nested():
    """Names whose order differs by case, by locale, and between paths and their parts."""
    names = ["a/b", "a-b", "a.b/c", "a b", "B", "b", "a/a/z", "10", "9", "é", "z", "k=1/a", "k=0/a"]
    for n, name in enumerate(names):
        yield f"{name}.jsonl", jsonl(range(100 * n, 100 * n + 20))
    yield "_hidden.jsonl", jsonl([-1])
    yield ".hidden.jsonl", jsonl([-2])
    yield "README.md", b"About the data.\n"


def with_strays(made):
    def all_files():
        yield from made()
        for suffix in ("mp4", "bin", "npy", "npz", "idx", "mkv", "h5", "safetensors", "lance"):
            yield f"cat/stray.{suffix}", b"stray"

    return all_files


def many_tables():
    for n in range(270):
        yield f"{n}.parquet", parquet([range(20 * n, 20 * n + 10)], Text(noise(n) % 300))


FILES = {
    "jsonl": files(".jsonl", jsonl, 4, 450),
    "2 jsonl": files(".jsonl", jsonl, 2, 350),
    "15 text": files(".txt", lines, 15, 20),
    "13 text": files(".txt", lines, 13, 70),
    "17 text": files(".txt", lines, 17, 20),
    "70 text": files(".txt", lines, 70, 8, more=0),
    "long jsonl": files(".jsonl", jsonl, 6, 900),
    "two of 63 kB": files(".jsonl", lambda ids: jsonl(ids, of_length(102)), 2, 500, more=0),
    "two of 68 kB": files(".jsonl", lambda ids: jsonl(ids, of_length(112)), 2, 500, more=0),
    "uneven": files(".jsonl", jsonl, 3, 20, more=200),
    "nested": nested,
    "jsonl and strays": with_strays(files(".jsonl", jsonl, 12, 20)),
    "json array": files(".json", json_array, 3, 900),
    "indented json": files(".json", indented, 3, 900),
    "gzip": files(".jsonl.gz", lambda ids: gzipped(jsonl(ids)), 20, 50, more=0),
    "long gzip": files(".jsonl.gz", lambda ids: gzipped(jsonl(ids)), 3, 900),
    "zstd": files(".jsonl.zst", lambda ids: zstd(jsonl(ids)), 3, 900),
    "text": files(".txt", lines, 3, 900),
    "csv": files(".csv", csv, 3, 900),
    "multiline csv": files(".csv", multiline_csv, 3, 900),
    "tsv": files(".tsv", lambda ids: csv(ids, delimiter="\t"), 3, 900),
    "libsvm": files(".libsvm", libsvm, 3, 900),
    "webdataset": files(".tar", webdataset, 3, 120),
    "zip": files(".zip", lambda ids: zipped((f"{n}.bin", b"w" * 9000) for n in ids), 2, 300),
    "arrow file": files(".arrow", arrow, 3, 900),
    "arrow stream": files(".arrows", lambda ids: arrow(ids, stream=True), 3, 900),
    "parquet": table(None, 5, 900, 256),
    "small parquet": table(None, 1, 500, 500),
    "3 row groups": table(Text(20), 1, 2700, 900),
    "18 row groups": table(None, 1, 900, 50),
    "110 row groups": table(None, 1, 2200, 20),
    "300 row groups": table(None, 1, 3000, 10),
    "many parquet": many_tables,
    "prompt of 63": table(Text(63, dictionary=True), 2, 1000, 500),
    "prompt of 64": table(Text(64, dictionary=True), 2, 1000, 500),
    "prompt without bounds": table(Text(5000, dictionary=True, bounds=False), 1, 400, 100),
    "prompt 4 times": table(Text(1000, dictionary=True), 1, 400, 4),
    "prompt 5 times": table(Text(1000, dictionary=True), 1, 400, 5),
    "row groups of 2 MB": table(Text(8000, dictionary=True), 1, 64_000, 250),
    "row groups of 8 MB": table(Text(32_000, dictionary=True), 1, 5000, 250),
    "images": images,
    "images and strays": with_strays(images),
    "large text": one_large(".txt", lines),
    "large csv": one_large(".csv", csv),
    "large libsvm": one_large(".libsvm", libsvm),
    "large json array": one_large(".json", json_array),
    "large gzip": one_large(".txt.gz", lambda ids, text: gzipped(lines(ids, text))),
    "large arrow file": one_large(".arrow", lambda ids, text: arrow(ids, rows=20, text=text)),
    "large arrow stream": one_large(
        ".arrows", lambda ids, text: arrow(ids, stream=True, rows=20, text=text)
    ),
    "large jsonl": files(".jsonl", lambda ids: jsonl(ids, of_length(5900)), 5, 6600, apart=10_000),
    "many large gzip": files(
        ".jsonl.gz", lambda ids: gzipped(jsonl(ids, of_length(5900))), 40, 800
    ),
    "narrow parquet": table(None, 4, 650_000, 100_000, apart=10**6),
    "parquet of long strings": table(Text(5900), 4, 8500, 1000, apart=10_000),
}
