"""A shard with a sparse member, which only GNU tar itself writes."""

import subprocess
import tempfile
from pathlib import Path


def sparse_tar(dialect):
    """The samples a, b and c. `b.bin` has more holes than one header can list."""
    with tempfile.TemporaryDirectory() as scratch:
        names = ["a.txt", "b.bin", "b.txt", "c.txt"]
        for name in names:
            Path(scratch, name).write_text(name)
        with open(Path(scratch, "b.bin"), "wb") as file:
            for number in range(7):
                file.seek(number << 16)
                file.write(b"x")
        command = ["tar", "-cS", f"--format={dialect}", "--hole-detection=raw", *names]
        return subprocess.run(command, cwd=scratch, check=True, capture_output=True).stdout
