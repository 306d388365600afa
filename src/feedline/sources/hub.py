"""From locations, which may be data sets with configs and splits, to the files that are meant."""

from collections.abc import Mapping
from typing import Any

from feedline.errors import ArgumentError, NotFoundError
from feedline.io.formats.listing import matching, within_zip
from feedline.io.stores.access import Access, on_hub
from feedline.io.stores.listing import Location, find, spelled_out
from feedline.io.stores.patterns import Found
from feedline.io.stores.remote import Remote
from feedline.io.stores.secrets import is_web, public
from feedline.sources.hub_layout import DataSet


def find_data(
    location: Location, access: Access, config: str | None, split: str | None, revision: str | None
) -> list[Found]:
    """The files that the arguments of `read` name. An ordinary folder gives all that it holds."""
    for name, value in (("config", config), ("split", split), ("revision", revision)):
        if value is not None and not (isinstance(value, str) and value):
            raise ArgumentError(f"{name} must be a name, but it is {value!r}.")
    listings = []
    for place in _places(location, access, revision):
        asked = config is not None or split is not None
        if isinstance(place, DataSet):
            listings.append(place.choose(config, split) if asked else place.unasked())
        elif asked:
            raise ArgumentError(
                "read: config and split choose among the files of a folder, but the location is "
                f"a {place.how} in {place.root}. Name the folder, or leave them out."
            )
        else:
            listings.append(place)
    return listings


def splits_of(
    location: Location,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Each config's splits, the default config first. Empty if the location declares none."""
    place, *others = _places(location, Access(storage_options), revision)
    if others or not isinstance(place, DataSet) or not place.declared:
        return {}
    configs = sorted(place.configs.items(), key=lambda item: not item[1].default)
    return {name: list(config.patterns or place.splits(config)) for name, config in configs}


def _places(location: Location, access: Access, revision: str | None) -> list[DataSet | Found]:
    texts = spelled_out(location)
    if revision is not None and not any(map(on_hub, texts)):
        raise ArgumentError(
            f"read: revision is for hf://datasets/ locations, but got {public(texts[0])}. In a "
            "clone, check that revision out."
        )
    special = {t: _repository(t, access, revision) or _zipped(t, access, revision) for t in texts}
    rest = [text for text in texts if not special[text]]
    found = iter(find(rest, access, revision) if rest else ())
    places = [special[text] or next(found) for text in texts]
    return [DataSet(p.root, p) if isinstance(p, Found) and p.how == "folder" else p for p in places]


def _repository(text: str, access: Access, revision: str | None) -> DataSet | None:
    if not on_hub(text):
        return None
    service, path = access.locate(text, revision)
    whole = path.count("/") == 4  # hf://datasets/owner/name, and nothing within it.
    return DataSet(path, Remote(service, access)) if whole else None


def _zipped(text: str, access: Access, revision: str | None) -> Found | None:
    """What `data.zip/train.csv` names, unless `data.zip` is a folder."""
    path, mark, query = text.partition("?") if is_web(text) else (text, "", "")
    if inside := within_zip(path):
        try:
            (archive,) = find(inside[0] + mark + query, access, revision)
        except NotFoundError:
            return None
        if archive.how == "file":
            return matching(archive, inside[1])
    return None
