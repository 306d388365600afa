"""Opens a sound or video file with PyAV, which the caller has made sure is installed."""

import io
from typing import Any


def open_container(file: io.IOBase, formats: str, **options: str) -> Any:
    """Open `file` if it has one of `formats`, whatever the encoding of its tags.

    FFmpeg also reads playlists and scripts (HLS, DASH, concat), which name other files and hosts.
    So it gets a list of formats, and no protocol.
    """
    import av

    options |= {"format_whitelist": formats, "protocol_whitelist": "none"}
    if int(av.__version__.partition(".")[0]) < 19:  # These refuse tags that are not UTF-8.
        return av.open(file, "r", options=options, metadata_errors="ignore")
    return av.open(file, "r", options=options)
