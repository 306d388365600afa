"""Loads what a user passes as `tokenizer`: a Hub name, a folder, a file or a library's object."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from json import loads
from pathlib import Path
from typing import Any

from feedline.errors import ArgumentError, NotFoundError
from feedline.text.backends import ByteTokenizer, Tokenizer
from feedline.text.sentencepiece_backend import SentencePieceTokenizer
from feedline.text.tiktoken_backend import PUBLISHED, TiktokenTokenizer
from feedline.text.tokenizers_backend import HuggingFaceTokenizer, TokenizerDefinition

_FIRST_RANK = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
"""How a rank file of tiktoken starts."""
_FIRST_PIECE = re.compile(rb"\n.\n", re.DOTALL)
"""How a sentencepiece model starts: with the tags of its first piece, and of that piece's text."""
_ROLES = ("bos", "eos", "pad")


def load_tokenizer(tokenizer: Any) -> Tokenizer:
    """Load any tokenizer that `tokenize` takes."""
    return load_with_definition(tokenizer, chat=False)[0]


def load_with_definition(tokenizer: Any, *, chat: bool) -> tuple[Tokenizer, TokenizerDefinition]:
    """Also return its definition. `chat` says that a template is worth a request to the Hub."""
    if (loaded := _without_json(tokenizer)) is None:
        definition = find_definition(tokenizer, chat=chat)
        return HuggingFaceTokenizer(definition), definition
    roles = {"bos_token": loaded.bos, "eos_token": loaded.eos} if loaded.special else {}
    special = {role: loaded.pieces([n])[0].decode() for role, n in roles.items() if n is not None}
    return loaded, TokenizerDefinition(loaded.name, "", special=special)


def _without_json(tokenizer: Any) -> Tokenizer | None:
    """Load a tokenizer that has no `tokenizer.json`. Return None if it is not of such a kind."""
    libraries = {each.__module__.partition(".")[0] for each in type(tokenizer).__mro__}
    if "tiktoken" in libraries:
        return TiktokenTokenizer.of_encoding(tokenizer)
    if "sentencepiece" in libraries:
        loaded = SentencePieceTokenizer("sentencepiece", tokenizer.serialized_model_proto())
        own = tokenizer.encode("", out_type=int)  # It may have been made with add_bos or add_eos.
        loaded.prefix = [number for number in own if number == loaded.bos]
        loaded.suffix = [number for number in own if number == loaded.eos]
        return loaded
    if not isinstance(tokenizer, str | os.PathLike):
        return None
    if tokenizer == "bytes":
        return ByteTokenizer()
    path = Path(tokenizer).expanduser()
    if not path.is_file():
        by_name = tokenizer in (*PUBLISHED, "o200k_harmony") and not path.exists()
        return TiktokenTokenizer.of_name(str(tokenizer)) if by_name else None
    with path.open("rb") as file:  # Either library's file may be named tokenizer.model.
        start = file.read(1024)
    if _FIRST_RANK.match(start):
        return TiktokenTokenizer.of_file(path)
    if _FIRST_PIECE.match(start) and not start.lstrip().startswith(b"{"):
        return SentencePieceTokenizer(str(path), path.read_bytes())
    return None


def find_definition(tokenizer: Any, *, chat: bool = False) -> TokenizerDefinition:
    """Find a `tokenizer.json` and its settings. `chat` is as for `load_with_definition`."""
    if isinstance(tokenizer, str | os.PathLike):
        return _by_name(os.fspath(tokenizer), chat)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not any(each.__module__.startswith("tokenizers") for each in type(backend).__mro__):
        raise ArgumentError(
            'tokenizer must be a Hub name, a folder, a file, "bytes", or an object from '
            "tokenizers, tiktoken, sentencepiece, or transformers if it has a tokenizer.json, "
            f"but it is {tokenizer!r:.80}."
        )
    # A compiled tokenizer gives its JSON only to pickle.
    json = backend.to_str() if hasattr(backend, "to_str") else backend.__reduce__()[1][0].decode()
    name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
    bos, eos, pad = (getattr(tokenizer, f"{role}_token_id", None) for role in _ROLES)
    special = dict(getattr(tokenizer, "special_tokens_map", {}))
    templates = _templates(getattr(tokenizer, "chat_template", None))
    return TokenizerDefinition(name, json, eos, pad, special, templates, bos)


def _by_name(name: str, chat: bool) -> TokenizerDefinition:
    path = Path(name).expanduser()
    fetch: Callable[[str], Path | None]
    if not name:
        raise ArgumentError('tokenizer is an empty string. Give a Hub name, a path or "bytes".')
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
    settings = _settings(fetch("tokenizer_config.json"))
    special = {key: _token(value) for key, value in settings.items() if key.endswith("_token")}
    special = {key: token for key, token in special.items() if isinstance(token, str)}
    bos, eos, pad = (special.get(f"{role}_token") for role in _ROLES)
    if eos is None:
        model = _settings(fetch("config.json"))
        eos, pad = _token(model.get("eos_token_id")), pad or _token(model.get("pad_token_id"))
        bos = bos or _token(model.get("bos_token_id"))
    templates = _templates(settings.get("chat_template"))
    if path.exists() or (chat and not templates):
        with suppress(NotFoundError):  # Only a chat needs it, and that will say so.
            if file := fetch("chat_template.jinja"):
                templates["default"] = file.read_text("utf-8")
    json = main.read_text("utf-8", errors="replace")
    return TokenizerDefinition(name, json, eos, pad, special, templates, bos)


def _settings(file: Path | None) -> dict[str, Any]:
    try:
        # Not orjson: Transformers writes Infinity and huge integers into these files.
        return dict(loads(file.read_bytes())) if file else {}
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"tokenize: {file} is not a JSON object ({error}).") from error


def _templates(setting: Any) -> dict[str, str]:
    if isinstance(setting, list):
        return {each["name"]: each["template"] for each in setting}
    return {"default": setting} if isinstance(setting, str) else dict(setting or {})


def _token(setting: Any) -> Any:
    if isinstance(setting, list):
        return setting[0] if setting else None
    if isinstance(setting, int) and setting < 0:
        return None
    return setting.get("content") if isinstance(setting, dict) else setting


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _on_hub(repo: str, file: str) -> Path | None:
    """Find a file of a model on the Hub, or return None if the model has no such file.

    The Hub's cache is searched by hand first. Importing its client would take longer than all else
    before the first batch.
    """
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
