"""The bytes that pass through the calling process under `executor="ray"`.

Its reads of files are the kernel's count, in /proc/self/io. Ray's object store is shared
memory, which the kernel does not count, so what goes to and from workers is taken from `stats()`.
"""

from pathlib import Path

import text
from corpus import resized, text_folder
from harness import measure, released, variant


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def through_caller(data, figure):
    import ray

    import feedline as fl

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    rows = fl.read(data, columns=["text"]).shuffle().tokenize(text.TOKENIZER).pack(text.LENGTH)
    list(fl.source([{"n": 0}]).map(dict).rows(executor="ray"))  # Imports are reads too.
    before = bytes_read()
    with fl.Loader(rows, 64, executor="ray") as loader:
        for _ in loader:
            pass
    figures = {"read": bytes_read() - before}
    figures |= {name: getattr(loader.stats(), name, 0) for name in ("bytes_sent", "bytes_received")}
    ray.shutdown()
    yield figures[figure]


def main():
    jobs = {kind: resized(text_folder(kind), 4) for kind in ("jsonl", "parquet", "json.gz")}
    print("| MB | Stored | Read by the caller | The same in the release | Sent | Received |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, data in jobs.items():
        read, sent, received = (
            variant(through_caller, name, figure=figure)
            for figure in ("read", "bytes_sent", "bytes_received")
        )
        stored = sum(file.stat().st_size for file in data.iterdir())
        figures = [measure(each, data).amount for each in (read, released(read), sent, received)]
        print(
            f"| {name} | {' | '.join(f'{n / 1e6:,.0f}' for n in (stored, *figures))} |", flush=True
        )


if __name__ == "__main__":
    main()
