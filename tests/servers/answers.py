"""What a web server, S3, Google Cloud Storage and Azure answer, for files in a folder."""

import bisect
import os
import re
from dataclasses import dataclass, field
from email.utils import formatdate
from xml.sax.saxutils import escape

PAGE = 1000


@dataclass
class Answer:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    file: str | None = None
    start: int = 0
    size: int = 0


def walk(folder):
    """The files' relative paths, sorted."""
    return sorted(
        os.path.join(parent, name)[len(folder) + 1 :]
        for parent, _, names in os.walk(folder)
        for name in names
    )


def etag(status):
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'


def file(path, headers, settings):
    if not os.path.isfile(path):
        return Answer(404, body=b"<Error><Code>NoSuchKey</Code></Error>")
    status = os.stat(path)
    size, about = status.st_size, {}
    if settings["etags"]:
        about = {"ETag": etag(status), "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("range", ""))
    if not wanted or not settings["ranges"]:
        return Answer(200, about, file=path, size=size)
    start, last = int(wanted[1]), min(int(wanted[2] or size), size - 1)
    if start >= size:
        return Answer(416, about | {"Content-Range": f"bytes */{size}"})
    about["Content-Range"] = f"bytes {start}-{last}/{size}"
    return Answer(206, about, file=path, start=start, size=last + 1 - start)


def wrong_region(headers, region):
    """What S3 answers if a request is signed for another region than the bucket's."""
    if region is None or f"/{region}/s3/" in headers.get("authorization", ""):
        return None
    error = f"<Error><Code>AuthorizationHeaderMalformed</Code><Region>{region}</Region></Error>"
    return Answer(400, body=error.encode())


class Buckets:
    def __init__(self):
        self._keys = {}

    def list(self, bucket, query):
        if not os.path.isdir(bucket):
            return Answer(404, body=b"<Error><Code>NoSuchBucket</Code></Error>")
        after = query.get("continuation-token") or query.get("marker")
        prefix = query.get("prefix", "")
        if not after:  # Later pages come from the first one's walk.
            folder = prefix[: prefix.rfind("/") + 1]
            keys = [folder + key for key in walk(f"{bucket}/{folder}".rstrip("/"))]
            self._keys[bucket, prefix] = [key for key in keys if key.startswith(prefix)]
        keys = self._keys[bucket, prefix]
        if "delimiter" in query:
            keys = [key for key in keys if "/" not in key[len(prefix) :]]
        first = bisect.bisect_right(keys, after or query.get("start-after", ""))
        page = [(escape(key), os.stat(f"{bucket}/{key}")) for key in keys[first : first + PAGE]]
        marker = page[-1][0] if first + PAGE < len(keys) else None
        return Answer(200, body=(_azure if "comp" in query else _s3)(page, marker).encode())


def _s3(page, marker):
    items = "".join(
        f"<Contents><Key>{key}</Key><Size>{status.st_size}</Size><ETag>{etag(status)}</ETag>"
        "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        for key, status in page
    )
    more = f"<NextContinuationToken>{marker}</NextContinuationToken>" if marker else ""
    return f"<ListBucketResult>{items}{more}</ListBucketResult>"


def _azure(page, marker):
    # Azure quotes an ETag in headers, but not in listings.
    items = "".join(
        f"<Blob><Name>{key}</Name><Properties><Content-Length>{status.st_size}</Content-Length>"
        f"<Etag>{etag(status)[1:-1]}</Etag><Content-Type>text/plain</Content-Type>"
        "<Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified></Properties></Blob>"
        for key, status in page
    )
    more = f"<NextMarker>{marker}</NextMarker>" if marker else ""
    return f"<EnumerationResults><Blobs>{items}</Blobs>{more}</EnumerationResults>"
