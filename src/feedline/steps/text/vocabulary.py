"""Finding a tokenizer's definition, and its end and padding tokens."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from feedline.core.errors import ArgumentError, NotFoundError


class Definition(NamedTuple):
    name: str
    json: str
    """The content of `tokenizer.json`."""
    eos: str | int | None
    pad: str | int | None


def find_definition(tokenizer: Any) -> Definition:
    if isinstance(tokenizer, str | os.PathLike):
        return _by_name(os.fspath(tokenizer))
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not type(backend).__module__.startswith("tokenizers"):
        raise ArgumentError(
            'tokenizer must be a Hub name, a folder, a tokenizer.json, "bytes", or an object from '
            f"tokenizers or transformers that is backed by one, but it is {tokenizer!r:.80}."
        )
    # A compiled tokenizer gives its JSON only to pickle.
    json = backend.to_str() if hasattr(backend, "to_str") else backend.__reduce__()[1][0].decode()
    name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
    eos, pad = (getattr(tokenizer, f"{role}_token_id", None) for role in ("eos", "pad"))
    return Definition(name, json, eos, pad)


def _by_name(name: str) -> Definition:
    path = Path(name).expanduser()
    fetch: Callable[[str], Path | None]
    if path.exists():
        fetch = partial(_in_folder, path if path.is_dir() else path.parent)
    elif name.endswith(".json") or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise NotFoundError(f"tokenize: {name} does not exist.")
    else:
        fetch = partial(_on_hub, name)
    main = path if path.is_file() else fetch("tokenizer.json")
    if main is None:
        raise NotFoundError(
            f"tokenize: {name} has no tokenizer.json. Load it with transformers' AutoTokenizer, "
            "which converts older files, and pass that object."
        )
    found: dict[str, Any] = {}
    for file, key in (("tokenizer_config.json", "{}_token"), ("config.json", "{}_token_id")):
        if len(found) < 2 and (config := fetch(file)) is not None:
            settings = orjson.loads(config.read_bytes())
            for role in ("eos", "pad"):
                if (token := _token(settings.get(key.format(role)))) is not None:
                    found.setdefault(role, token)
    return Definition(name, main.read_text("utf-8"), found.get("eos"), found.get("pad"))


def _token(setting: Any) -> Any:
    if isinstance(setting, list):
        return setting[0] if setting else None
    if isinstance(setting, int) and setting < 0:
        return None
    return setting.get("content") if isinstance(setting, dict) else setting


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _on_hub(repo: str, file: str) -> Path | None:
    """The cached copy if there is one. That needs no request, and no import of the Hub's client,
    which takes longer than all else before the first batch."""
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    cache = Path(env.get("HF_HUB_CACHE") or f"{home}/hub").expanduser()
    folder = cache / f"models--{repo.replace('/', '--')}"
    if (folder / "refs/main").is_file():
        commit = (folder / "refs/main").read_text().strip()
        if cached := _in_folder(folder / "snapshots" / commit, file):
            return cached
        if (folder / ".no_exist" / commit / file).exists():
            return None

    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(repo, file))
    except Exception as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            return None
        raise NotFoundError(
            f"tokenize: {repo!r} is no path here, and its {file} cannot be had from the Hugging "
            f"Face Hub ({type(error).__name__}). Check the name, the network and, for a gated "
            'model, HF_TOKEN. The tokenizer "bytes" needs no download.'
        ) from error
