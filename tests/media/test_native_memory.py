"""Decoding part of a file leaves nothing behind in FFmpeg's memory."""

import ctypes
import gc
import subprocess
import sys
from itertools import pairwise

import pytest
from video_files import filmed

import feedline as fl

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
CLIPS = 200


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS.split()]


def bytes_in_use():
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    return libc.mallinfo2().uordblks


def growth(step, path):
    """For each clip, in the best of three runs, since caches fill in the first."""
    clips = getattr(fl.source({"file": [path] * CLIPS}), step)("file", duration=0.2)
    used = []
    for _ in range(4):
        assert len(list(clips.rows(workers=0))) == CLIPS
        used.append(bytes_in_use())
    return min(after - before for before, after in pairwise(used)) / CLIPS


@pytest.mark.slow
@pytest.mark.parametrize("step", ["decode_video", "decode_audio"])
def test_a_clip_that_ends_before_its_file_leaks_nothing(step, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(filmed(60, sound=20))
    # In a process of its own, where no other test's threads allocate.
    variables = {"PYTHONPATH": ":".join(sys.path), "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    command = [sys.executable, __file__, step, path]
    assert float(subprocess.check_output(command, env=variables)) < 40


if __name__ == "__main__":
    print(growth(*sys.argv[1:]))
