"""The fingerprint of format 1, by which the caches and Parquet folders of release 0.1.0 are found.

That release hashed its own objects: their classes, modules and attributes, in the order in which
they were set. This builds the same objects from each step's identity, so all names here are frozen.
A step or an argument that the release lacked gives no fingerprint, since its rows would differ.
"""

import re
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.cache.fingerprint import Hasher, OpaqueError
from feedline.order.spec import ORDER_1
from feedline.plan.apply import Apply
from feedline.plan.logical import Op
from feedline.plan.passes import WithOrder, asked_order

DIGITS = 24

# For a user's function that has imported one of these. The digests are of Python 3.11's bytecode.
_CLASS_MODULES = {
    "Origin": "core.origin",
    "Pipeline": "pipeline",
    "Loader": "loader.loader",
    "Encoder": "steps.tabular.encoder",
    "Scale": "steps.tabular.scale",
    "Categories": "steps.tabular.categories",
    "Model": "trees.model",
}
_FUNCTION_DIGESTS = {
    "concat": "fd2e0929d5e2019f38f4284a069dc7328fb34c7bbc86cffecb279eb306922420",
    "read": "369bafddc56d7dc572f7e2c11c21a5a1f09e714c15acbbe39585b9a0cc763ec9",
    "round_robin": "e1927f11520ff82e4dd15b7969a4ed1b104e9c3debc4f980abb4ed17ef232378",
    "sample": "e8e1782de864235d03a13d67edaf867332dba63838a15269ec39bc0f1e74b4a7",
    "source": "6147ca21c5c131066fcfdc6a2392f07647fa2dc2871668e98acc0fb020deb65b",
    "zip": "c79ca7bc80892395b35435ebeb5ad4a74ad0d3d204874a21bb3af3b5c817bab9",
}


def fingerprint(op: Op, key: str | None, *settings: object) -> str | None:
    """None if the release cannot have made these rows. It had order 1 only."""
    if asked_order(op) not in (None, ORDER_1):
        return None
    try:
        return _Format1Hasher(keyed=key is not None).fingerprint(op, key, (1, *settings))[:DIGITS]
    except OpaqueError:
        return None


class _Parts(NamedTuple):
    """An object that was hashed by its class's name and these values, and not by its attributes."""

    name: str
    parts: list[Any]


class _Format1Hasher(Hasher):
    def _of_own(self, value: Any) -> bytes | None:
        if isinstance(value, _Parts):
            return self._combined(*value)
        if isinstance(value, Op):
            return self._of_op(value)
        if isinstance(value, FunctionType) and value.__name__ in _FUNCTION_DIGESTS:
            return bytes.fromhex(_FUNCTION_DIGESTS[value.__name__])
        if isinstance(value, type):
            name = value.__qualname__
            module = "core.errors" if issubclass(value, Exception) else _CLASS_MODULES.get(name)
            path = f"feedline.{module}" if module else value.__module__
            return self._combined(type(value).__name__, [name, [path]])
        if hasattr(value, "_identity"):
            name, arguments, _, format1 = value._identity()
            given = {**arguments, **format1}
            return self.digest(_model(**given) if name == "model" else _encoder(**given))
        return None

    def _of_op(self, op: Op) -> bytes:
        if isinstance(op, WithOrder):
            return self.digest(op.input)
        if isinstance(op, Apply):
            return self.digest(_apply(op))
        name, arguments, _, format1 = op.identity()
        if name != "source":
            return self.digest(_OPS[name](op, **arguments, **format1))
        kind, class_name = format1["kind"], _SOURCE_CLASSES[format1["kind"]]
        if kind in ("dicts", "table", "arrays"):
            return self.digest(_source(op, **arguments, **format1))
        if self._keyed:
            return self._combined(class_name, [op.identity().signature, arguments["columns"]])
        following = _Format1Hasher(keyed=False, follows_paths=True)
        return self._combined(class_name, [following.digest(_source(op, **arguments, **format1))])


@cache
def _class(metaclass: type, path: str) -> Any:
    module, _, name = f"feedline.{path}".rpartition(".")
    return metaclass(name, (), {"__module__": module})


def _instance(metaclass: type, path: str, /, **attributes: Any) -> Any:
    instance = _class(metaclass, path)()
    vars(instance).update(attributes)
    return instance


_plain, _abstract = partial(_instance, type), partial(_instance, ABCMeta)


def _step(path: str, /, **attributes: Any) -> Any:
    return _abstract(f"steps.{path}", **attributes)


def _unary(path: str, below: Op, /, **attributes: Any) -> Any:
    return _step(path, inputs={"": below}, input=below, **attributes)


def _input(op: Op) -> Op:
    """`with_order` left no trace."""
    below = op.branches[""]
    return _input(below) if isinstance(below, WithOrder) else below


def _set(*names: str | None) -> frozenset[str]:
    return frozenset(name for name in names if name is not None)


def _policy(on_error: str, max_errors: int | None) -> _Parts:
    return _Parts("Policy", [on_error, max_errors])


# Sources.

_SOURCE_CLASSES = {
    "dicts": "Dicts",
    "table": "Table",
    "arrays": "Arrays",
    "dataset": "MapStyle",
    "stored dataset": "_Stored",
    "iterable": "Replayed",
    "query": "_Query",
    "partitions": "Partitioned",
}
_READ_OPTIONS = "types encoding delimiter decimal header multiline max_record_bytes max_depth"


def _read(_: Op, files: Any, format: str, columns: Any, partitions: Any, **rest: Any) -> _Parts:
    files = [*files, *rest.pop("companions", ())]
    if format == "files":
        name, held = "Tree", [rest.pop("rows")]
    else:
        options = {name: rest.pop(name) for name in _READ_OPTIONS.split()}
        name, held = "TableFiles", [_plain("formats.base.Options", **options)]
        if "on_error" in rest:
            name = "StreamedFiles"
            held.append(_policy(rest.pop("on_error"), rest.pop("max_errors")))
    return _Parts(name, [files, format, columns, partitions, held, *rest])


def _iterate(iterable: Iterable[Any]) -> Iterator[Any]:
    yield from iterable


def _source(op: Op, obj: Any, columns: Any, selected: Any, kind: str) -> Any:
    if kind in ("query", "partitions"):
        raise OpaqueError("the data is known to its engine alone")
    data = obj.source.content()
    if kind == "iterable":
        start, first_rows = data
        if isinstance(start, Iterable):
            iterate = FunctionType(_iterate.__code__, {"__name__": "feedline.sources.objects"})
            start = partial(iterate, start)
        return _Parts("Replayed", [(start, selected, first_rows)])
    size = {"_length": op.count(), "_names": columns, "_row_bytes": op.size(ORDER_1).row_bytes}
    if kind == "dataset":
        name = f"source({type(data).__name__})"
        get = _abstract("sources.map_style._GetItem", name=name, _dataset=data, _selected=selected)
        return _abstract("sources.map_style.MapStyle", **size, _get=get)
    module, held = {
        "dicts": ("indexed", {"_rows": data, "_selected": selected}),
        "table": ("indexed", {"_table": data}),
        "arrays": ("indexed", {"_columns": data}),
        "stored dataset": ("hugging_face", {"_dataset": data}),
    }[kind]
    return _abstract(f"sources.{module}.{_SOURCE_CLASSES[kind]}", **held, **size)


# Other operations.


def _mix(op: Op, weights: dict[str, float], until: str) -> Any:
    exact = [Fraction(repr(weight)) for weight in weights.values()]
    shares = [weight / sum(exact) for weight in exact]
    quotas = {"names": list(weights), "_shares": shares, "weights": list(map(float, shares))}
    return _step(
        "mix.Mix",
        step=op.identity().name,
        until=until,
        weights=weights,
        _schedule=_plain("steps.schedule.Schedule", **quotas),
        _sources=dict(op.branches),
        inputs=dict(op.inputs),
    )


def _pack(op: Op, length: int, mode: str, pad_id: int) -> Any:
    too_long = _input(op).transforms[0].identity().arguments["too_long"]
    name, how = {"concat": ("CutStream", mode), "whole": ("FitWhole", f"whole, {too_long}")}[mode]
    return _unary(f"text.pack.{name}", _input(op), length=length, pad=pad_id, _how=how)


def _whole_batches(op: Op, **arguments: Any) -> Any:
    function = _map_batches(_input(op), **arguments)
    function.ordinal = _input(op).ordinals["function"]
    return _unary("map_batches.Runs", _input(op), chain=(function,), unit=function.batch_rows)


_OPS: dict[str, Callable[..., Any]] = {
    "read": _read,
    "cache": lambda _, fingerprint, released: _Parts("Cached", [released]),
    "shuffle": lambda op, window: _unary("shuffle.Shuffle", _input(op), _window=window),
    "take": lambda op, n: _unary("take.Take", _input(op), _rows=n),
    "skip": lambda op, n: _unary("skip.Skip", _input(op), _rows=n),
    "repeat": lambda op, times: _unary("repeat.Repeat", _input(op), _times=times),
    "concat": lambda op: _step("concat.Concat", inputs=dict(op.inputs)),
    "zip": lambda op: _step("zip.Zip", inputs=dict(op.inputs)),
    "sample": _mix,
    "round_robin": _mix,
    "pack": _pack,
    "map_batches": _whole_batches,
}


# Transforms. Each function gets the operation before the transform.


def _apply(op: Apply) -> Any:
    """A shared transform was fused with all back to the first shared one of the same run."""
    run = [op]
    while op.shared and isinstance(below := _input(run[0]), Apply):
        run.insert(0, below)
    while op.shared and not run[0].shared:
        del run[0]
    name = "apply.Shared" if op.shared else "apply.Deferred"
    return _unary(name, _input(run[0]), chain=tuple(map(_transform, run)))


def _transform(op: Apply) -> Any:
    below, ((name, arguments, _, format1),) = _input(op), op.identity().arguments["steps"]
    transform = _TRANSFORMS[name](below, **arguments, **format1)
    transform.checked = below.columns is not None
    series = {"BatchFunction": "function", "_Part": "split"}.get(type(transform).__name__)
    if series := series or getattr(transform, "series", None):
        transform.ordinal = below.ordinals[series]
    return transform


def _name(step: str, fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return f"{step}({getattr(fn, '__name__', type(fn).__name__)})"


def _row_function(step: str, _: Op, fn: Any, rng: bool, on_error: str, max_errors: Any) -> Any:
    return _step(
        f"function.{step.title().replace('_', '')}",
        name=_name(step, fn),
        _function=fn,
        _rng=rng,
        series="random" if rng else "function",
        policy=_policy(on_error, max_errors),
        one_to_one=step == "map" and on_error != "skip",
    )


def _filter(below: Op, expression: Any = None, **arguments: Any) -> Any:
    if arguments:
        return _row_function("filter", below, **arguments)
    stored = pa.ipc.open_file(expression.__reduce__()[1][0]).schema
    text = stored.to_string(truncate_metadata=False)
    fields = re.findall(r"^field_ref: '(.*)'$", text, re.MULTILINE)
    reads = _set(*fields) if fields and len(fields) == text.count("field_ref: ") else None
    name = f"filter({' '.join(str(expression).split()):.60})"
    return _step("where.Where", name=name, _expression=expression, reads=reads)


def _map_batches(_: Op, **arguments: Any) -> Any:
    if arguments.keys() == {"encoder"}:
        rules = _encoder(**arguments["encoder"].arguments)._rules
        names = _set(*rules)
        return _step("tabular.encoder._Encode", _rules=rules, reads=names, writes=names)
    return (_predict if "model" in arguments else _batch_function)(**arguments)


def _batch_function(fn: Any, format: str, batch_rows: int, rowwise: bool) -> Any:
    return _step(
        "map_batches.BatchFunction",
        name=_name("map_batches", fn),
        batch_rows=batch_rows,
        _function=fn,
        _form=format,
        one_to_one=rowwise,
        _built=None,
    )


def _select(below: Op, names: tuple[str, ...]) -> Any:
    name, reads = f"select({', '.join(names)})", _set(*names)
    writes = None if below.columns is None else _set(*below.columns) - reads
    return _step("columns.Select", _names=names, name=name, reads=reads, writes=writes)


def _rename(_: Op, mapping: dict[str, str]) -> Any:
    writes = _set(*mapping, *mapping.values())
    return _step("columns.Rename", _mapping=mapping, reads=_set(*mapping), writes=writes)


def _into(_: Op, into: str, value: str | int) -> Any:
    name = f"into({into})"
    return _step("columns.Constant", name=name, _into=into, _value=value, writes=_set(into))


def _split(_: Op, low: int, high: int, by: str | None) -> Any:
    name = f"split({low / 2**53:.4g} to {high / 2**53:.4g}{f', by {by}' * bool(by)})"
    return _step("split._Part", name=name, _low=low, _high=high, _by=by, reads=_set(by))


def _prepare_documents(_: Op, longest: int | None, too_long: str) -> Any:
    return _step("text.documents.Prepare", _longest=longest, _too_long=too_long)


def _tokenize(_: Op, tokenizer: str, found: dict[str, Any], **arguments: Any) -> Any:
    keys = "column into eos max_length loss_on chat_template template_variables tools"
    column, into, eos, max_length, loss_on, templates, variables, tools = _only(arguments, keys)
    encoder, chat = _step("text.encoders.Bytes"), None
    if tokenizer:
        encoder = _step(
            "text.encoders.Pretrained",
            name=found["name"],
            _json=tokenizer,
            **{name: found[name] for name in ("prefix", "suffix", "added", "eos", "pad")},
            _refusal=found["fallback_reason"],
        )
    if templates:
        attributes = {"_templates": templates, "_variables": variables, "_added": found["added"]}
        chat = _plain("steps.text.chat.Chat", **attributes)
    labels = [] if loss_on is None else ["labels"]
    return _step(
        "text.tokenize.Tokenize",
        _text=column,
        _into=into,
        _tools=tools,
        _labels=labels,
        reads=_set(column, tools),
        writes=_set(column, tools, into, *labels),
        _encoder=encoder,
        _chat=chat,
        _suffix=eos["text"],
        _chat_suffix=eos["chat"],
        _max_length=max_length,
    )


def _only(arguments: dict[str, Any], names: str) -> list[Any]:
    """The values of these arguments, which must be all that there are."""
    if arguments.keys() != set(names.split()):
        raise OpaqueError("the release had other arguments")
    return [arguments[name] for name in names.split()]


def _media(path: str, step: str, arguments: dict[str, Any], more: str = "") -> list[Any]:
    """The step with the attributes that all media steps had, and then the `more` arguments."""
    keys = f"column into on_error max_errors max_file_bytes folder {more}"
    column, into, on_error, max_errors, max_file_bytes, folder, *rest = _only(arguments, keys)
    transform = _step(
        f"media.{path}",
        column=column,
        into=into,
        name=f"{step}({column})",
        reads=_set(column),
        writes=_set(into),
        policy=_policy(on_error, max_errors),
        one_to_one=on_error != "skip",
        _fetcher=_Parts("Fetcher", [int(max_file_bytes)]),
        _cells=_Parts("Cells", [folder]),
    )
    return [transform, *rest]


def _decode_image(below: Op, **given: Any) -> Any:
    framed, decoded = "size crop flip scale ratio", "gray interpolation background max_pixels"
    more = f"crop_fraction normalize channels_first format decoder {framed} {decoded}"
    step, fraction, (mean, std), *_ = _media("image.DecodeImage", "decode_image", given, more)
    step._as_pil, step._on_device = given["format"] == "pil", given["decoder"] == "device"
    framing = {name: given[name] for name in framed.split()}
    step._framing = _plain("steps.media.framing.Framing", **framing, fraction=fraction)
    channels = {"channels": 1 if given["gray"] else 3, "channels_first": given["channels_first"]}
    step._layout = _plain("steps.media.layout.Layout", **channels, mean=mean, std=std)
    step.series = "random" if given["flip"] or given["crop"] == "random" else None
    decoding = {name: given[name] for name in decoded.split()}
    step._decoder = _plain("steps.media.pictures.Decoder", framing=step._framing, **decoding)
    return step


def _decode_audio(below: Op, **given: Any) -> Any:
    more = "sample_rate mono max_duration max_file_duration"
    step, rate, *_ = _media("audio.DecodeAudio", "decode_audio", given, more)
    step._rate_column = f"{step.into}_sample_rate" if rate is None else None
    step.writes = _set(step.into, step._rate_column)
    step._decoder = _plain("steps.media.sounds.Decoder", **{n: given[n] for n in more.split()})
    return step


_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "map": partial(_row_function, "map"),
    "flat_map": partial(_row_function, "flat_map"),
    "filter": _filter,
    "map_batches": _map_batches,
    "select": _select,
    "rename": _rename,
    "into": _into,
    "split": _split,
    "tokenize": _tokenize,
    "pack": _prepare_documents,
    "read_bytes": lambda _, **given: _media("step.ReadBytes", "read_bytes", given)[0],
    "decode_image": _decode_image,
    "decode_audio": _decode_audio,
}


# Encoders and tree models. Their identities hold what their files hold, in the same order.


def _encoder(columns: dict[str, dict[str, Any]]) -> Any:
    def rule(kind: str, **fields: Any) -> Any:
        path = {"scale": "scale.Scaling", "categories": "categories.Numbering"}[kind]
        return _plain(f"steps.tabular.{path}", **fields)

    rules = {name: rule(**saved) for name, saved in columns.items()}
    return _plain("steps.tabular.encoder.Encoder", _rules=rules)


def _layout(saved: dict[str, Any]) -> Any:
    def feature(saved: dict[str, Any]) -> Any:
        values = saved["vocabulary"]
        codes = {value: code for code, value in enumerate(values)}
        vocabulary = _plain("steps.tabular.values.Vocabulary", values=values, _codes=codes)
        return _plain("trees.layout.Feature", **saved | {"vocabulary": vocabulary})

    features, label = tuple(map(feature, saved["features"])), saved["label"]
    built = {"features": features, "label": label and feature(label)}
    return _plain("trees.layout.Layout", **saved | built)


def _model(booster: Any, history: Any, layout: Any) -> Any:
    built = layout and _layout(layout)
    return _plain("trees.model.Model", booster=booster, history=history, _layout=built)


def _predict(model: Any, classes: Any) -> Any:
    layout = _layout(model.arguments["layout"])

    def names(*kinds: str) -> tuple[str, ...]:
        return tuple(each.name for each in layout.features if not kinds or each.kind in kinds)

    roles = _plain(
        "trees.roles.Roles",
        label=None,
        features=names(),
        weight=None,
        group=None,
        base_margin=layout.base_margin,
        categorical=names("category"),
        sparse=names("sparse") or ("indices", "values"),
        missing=layout.missing,
    )
    reads = _set(layout.base_margin, *(each.name for each in layout.features if not each.optional))
    return _abstract(
        "trees.model._Predict",
        _layout=layout,
        _roles=roles,
        reads=reads,
        _classes=classes,
        _booster=model.format1["booster"],
        _alone=False,
        _copies={},
    )
