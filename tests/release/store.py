"""A remote store whose URLs and versions are the same wherever the tests run."""

from typing import ClassVar

import fsspec


class Store(fsspec.AbstractFileSystem):
    protocol = "released"
    files: ClassVar[dict] = {}
    fetched: ClassVar[list] = []
    """The path of each body that was asked for."""

    def info(self, path, **_):
        path = self._strip_protocol(path)
        if path not in self.files:
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(self.files[path]), "etag": "one"}

    def cat_file(self, path, start=None, end=None, **_):
        self.fetched.append(path)
        return self.files[self._strip_protocol(path)][start:end]


def published(name, data):
    """The URL of a file with these bytes."""
    fsspec.register_implementation(Store.protocol, Store, clobber=True)
    Store.files[f"store/{name}"] = data
    return f"released://store/{name}"
