"""How sound and video files are opened differs between releases of PyAV."""

import io

import av
import numpy as np
import pytest

import feedline as fl

TITLE = "Cafe del Mar"


def tagged(kind):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        video = container.add_stream("mpeg4", 10, width=16, height=16)
        audio = container.add_stream("aac", 8000, layout="mono")
        for each in (container, video, audio):
            each.metadata["title"] = TITLE
        picture = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 99, np.uint8), "rgb24")
        sound = av.AudioFrame.from_ndarray(np.full((1, 8000), 0.1, "f4"), "fltp", "mono")
        sound.sample_rate, sound.pts = 8000, 0
        container.mux(video.encode(picture) + video.encode() + audio.encode(sound) + audio.encode())
    return file.getvalue()


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
@pytest.mark.parametrize("step", ["decode_audio", "decode_video"])
def test_a_title_that_is_not_utf8_does_no_harm(step, kind):
    tidy = tagged(kind)
    untidy = tidy.replace(TITLE.encode(), "Café del Mar".encode("latin-1"))
    assert untidy != tidy
    one, other = getattr(fl.source({"x": [tidy, untidy]}), step)("x").rows(workers=0)
    assert one["x"].size
    assert np.array_equal(one["x"], other["x"])
