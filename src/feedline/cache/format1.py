"""The fingerprint of format 1, by which the caches and Parquet folders of release 0.1.0 are found.

That release hashed its own objects: their classes, modules and attributes, in the order in which
they were set. This builds the same objects from each step's identity, so all names here are frozen.
A step or an argument that the release lacked gives no fingerprint, since its rows would differ.
"""

import inspect
import re
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Mapping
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

_ROW_FUNCTION = "name _function _rng series policy one_to_one"
_MEDIA = "column into name reads writes policy one_to_one _fetcher _cells"
_SIZE = "_length _names _row_bytes"
_ABSTRACT_CLASSES = {
    "sources.indexed.Dicts": f"_rows _selected {_SIZE}",
    "sources.indexed.Table": f"_table {_SIZE}",
    "sources.indexed.Arrays": f"_columns {_SIZE}",
    "sources.hugging_face._Stored": f"_dataset {_SIZE}",
    "sources.map_style.MapStyle": f"{_SIZE} _get",
    "sources.map_style._GetItem": "name _dataset _selected",
    "steps.apply.Deferred": "inputs input chain",
    "steps.apply.Shared": "inputs input chain",
    "steps.shuffle.Shuffle": "inputs input _window",
    "steps.take.Take": "inputs input _rows",
    "steps.skip.Skip": "inputs input _rows",
    "steps.repeat.Repeat": "inputs input _times",
    "steps.concat.Concat": "inputs",
    "steps.zip.Zip": "inputs",
    "steps.mix.Mix": "step until weights _schedule _sources inputs",
    "steps.function.Map": _ROW_FUNCTION,
    "steps.function.Filter": _ROW_FUNCTION,
    "steps.function.FlatMap": _ROW_FUNCTION,
    "steps.where.Where": "name _expression reads",
    "steps.map_batches.Runs": "inputs input chain unit",
    "steps.map_batches.BatchFunction": "name batch_rows _function _form one_to_one _built",
    "steps.columns.Select": "_names name reads writes",
    "steps.columns.Rename": "_mapping reads writes",
    "steps.columns.Constant": "name _into _value writes",
    "steps.split._Part": "name _low _high _by reads",
    "steps.text.tokenize.Tokenize": (
        "_text _into _tools _labels reads writes _encoder _chat _suffix _chat_suffix _max_length"
    ),
    "steps.text.encoders.Bytes": "",
    "steps.text.encoders.Pretrained": "name _json prefix suffix added eos pad _refusal",
    "steps.text.documents.Prepare": "_longest _too_long",
    "steps.text.pack.CutStream": "inputs input length pad _how",
    "steps.text.pack.FitWhole": "inputs input length pad _how",
    "steps.media.step.ReadBytes": _MEDIA,
    "steps.media.image.DecodeImage": (
        f"{_MEDIA} _as_pil _on_device _framing _layout series _decoder"
    ),
    "steps.media.audio.DecodeAudio": f"{_MEDIA} _rate_column _decoder",
    "steps.tabular.encoder._Encode": "_rules reads writes",
    "trees.model._Predict": "_layout _roles reads _classes _booster _alone _copies",
}
_PLAIN_CLASSES = {
    "formats.base.Options": (
        "types encoding delimiter decimal header multiline max_record_bytes max_depth"
    ),
    "steps.schedule.Schedule": "names _shares weights",
    "steps.text.chat.Chat": "_templates _variables _added",
    "steps.media.framing.Framing": "size crop flip scale ratio fraction",
    "steps.media.layout.Layout": "channels channels_first mean std",
    "steps.media.pictures.Decoder": "framing gray interpolation background max_pixels",
    "steps.media.sounds.Decoder": "sample_rate mono max_duration max_file_duration",
    "steps.tabular.encoder.Encoder": "_rules",
    "steps.tabular.scale.Scaling": "center spread fill dtype",
    "steps.tabular.categories.Numbering": "values lists",
    "steps.tabular.values.Vocabulary": "values _codes",
    "trees.model.Model": "booster history _layout",
    "trees.layout.Layout": "features label complete base_margin missing",
    "trees.layout.Feature": "name kind width vocabulary optional",
    "trees.roles.Roles": "label features weight group base_margin categorical sparse missing",
}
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

# For a user's function that has imported one of these. The digests are of Python 3.11's bytecode.
_PUBLIC_MODULES = {
    "Origin": "core.origin",
    "Pipeline": "pipeline",
    "Loader": "loader.loader",
    "Encoder": "steps.tabular.encoder",
    "Scale": "steps.tabular.scale",
    "Categories": "steps.tabular.categories",
    "Model": "trees.model",
}
_PUBLIC_FUNCTIONS = {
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
            return self.digest(self._released(value))
        if isinstance(value, FunctionType) and value.__qualname__ in _PUBLIC_FUNCTIONS:
            return bytes.fromhex(_PUBLIC_FUNCTIONS[value.__qualname__])
        if isinstance(value, type):
            name = value.__qualname__
            module = "core.errors" if issubclass(value, Exception) else _PUBLIC_MODULES.get(name)
            path = f"feedline.{module}" if module else value.__module__
            return self._combined(type(value).__name__, [name, [path]])
        if hasattr(value, "_identity"):
            name, arguments, _, format1 = value._identity()
            given = {**arguments, **format1}
            return self.digest(_model(**given) if name == "model" else _encoder(**given))
        return None

    def _released(self, op: Op) -> Any:
        if isinstance(op, WithOrder):
            return op.input
        if isinstance(op, Apply):
            return _apply(op)
        name, arguments, signature, format1 = op.identity()
        if name != "source":
            return _built(_OPS.get(name), op, **arguments, **format1)
        name = _SOURCE_CLASSES[format1["kind"]]
        if name in ("Dicts", "Table", "Arrays"):
            return _source(op, name, **arguments)
        if self._keyed:
            return _Parts(name, [signature, arguments["columns"]])
        following = _Format1Hasher(keyed=False, follows_paths=True)
        return _Parts(name, [following.digest(_source(op, name, **arguments))])


def _built(build: Callable[..., Any] | None, /, *args: Any, **arguments: Any) -> Any:
    if build is None:
        raise OpaqueError("the release lacked this step")
    try:
        inspect.signature(build).bind(*args, **arguments)
    except TypeError as error:
        raise OpaqueError("the release lacked an argument") from error
    return build(*args, **arguments)


def _new(name: str, *values: Any) -> Any:
    """An object of the released class whose path ends in `name`, with its attributes in order."""
    kind, attributes = _class(name)
    instance = kind()
    vars(instance).update(zip(attributes.split(), values, strict=True))
    return instance


@cache
def _class(name: str) -> tuple[Any, str]:
    classes = _ABSTRACT_CLASSES | _PLAIN_CLASSES
    (path,) = (path for path in classes if f".{path}".endswith(f".{name}"))
    module, _, name = f"feedline.{path}".rpartition(".")
    metaclass = ABCMeta if path in _ABSTRACT_CLASSES else type
    return metaclass(name, (), {"__module__": module}), classes[path]


def _pop(arguments: dict[str, Any], names: str, *, last: bool = True) -> list[Any]:
    """Take out these arguments. If they are the `last`, no other may remain."""
    values = [arguments.pop(name) for name in names.split()]
    if last and arguments:
        raise OpaqueError("the release lacked an argument")
    return values


def _set(*names: str | None) -> frozenset[str]:
    return frozenset(name for name in names if name is not None)


def _policy(on_error: str, max_errors: int | None) -> _Parts:
    return _Parts("Policy", [on_error, max_errors])


def _input(op: Op) -> Op:
    below = op.branches[""]
    return _input(below) if isinstance(below, WithOrder) else below


def _unary(name: str, op: Op, *values: Any) -> Any:
    return _new(name, {"": _input(op)}, _input(op), *values)


# Operations.


def _read(_: Op, files: Any, format: str, columns: Any, partitions: Any, **rest: Any) -> _Parts:
    options = _PLAIN_CLASSES["formats.base.Options"]
    if format == "files":
        name, held = "Tree", _pop(rest, "rows")
    elif "companions" not in rest:
        name, held = "TableFiles", [_new("Options", *_pop(rest, options))]
    else:
        more, on_error, max_errors, *given = _pop(rest, f"companions on_error max_errors {options}")
        name, held = "StreamedFiles", [_new("Options", *given), _policy(on_error, max_errors)]
        files = [*files, *more]
    return _Parts(name, [list(files), format, columns, partitions, held])


def _source(op: Op, name: str, obj: Any, columns: Any, selected: Any) -> Any:
    if name in ("_Query", "Partitioned"):
        raise OpaqueError("the data is known to its engine alone")
    data = obj.source.content()
    if name == "Replayed":
        start, first_rows = data
        if isinstance(start, Iterable):
            iterate = FunctionType(_iterate.__code__, {"__name__": "feedline.sources.objects"})
            start = partial(iterate, start)
        return _Parts(name, [(start, selected, first_rows)])
    size = op.count(), columns, op.size(ORDER_1).row_bytes
    if name == "MapStyle":
        return _new(name, *size, _new("_GetItem", f"source({type(data).__name__})", data, selected))
    return _new(name, data, selected, *size) if name == "Dicts" else _new(name, data, *size)


def _iterate(iterable: Iterable[Any]) -> Iterator[Any]:
    yield from iterable


def _mix(op: Op, **arguments: Any) -> Any:
    weights, until = _pop(arguments, "weights until")
    exact = [Fraction(repr(weight)) for weight in weights.values()]
    total = sum(exact)
    shares = [weight / total for weight in exact]
    schedule = _new("Schedule", list(weights), shares, list(map(float, shares)))
    sources, inputs = dict(op.branches), dict(op.inputs)
    return _new("Mix", op.identity().name, until, weights, schedule, sources, inputs)


def _pack(op: Op, **arguments: Any) -> Any:
    length, mode, pad_id = _pop(arguments, "length mode pad_id")
    too_long = _input(op).transforms[0].identity().arguments["too_long"]
    name, how = {"concat": ("CutStream", mode), "whole": ("FitWhole", f"whole, {too_long}")}[mode]
    return _unary(name, op, length, pad_id, how)


def _whole_batches(op: Op, **arguments: Any) -> Any:
    function = _batch_function(**arguments)
    function.ordinal = _input(op).ordinals["function"]
    return _unary("Runs", op, (function,), function.batch_rows)


_OPS: dict[str, Callable[..., Any]] = {
    "read": _read,
    "cache": lambda _, fingerprint, released: _Parts("Cached", [released]),
    "shuffle": lambda op, window: _unary("Shuffle", op, window),
    "take": lambda op, n: _unary("Take", op, n),
    "skip": lambda op, n: _unary("Skip", op, n),
    "repeat": lambda op, times: _unary("Repeat", op, times),
    "concat": lambda op: _new("Concat", dict(op.inputs)),
    "zip": lambda op: _new("Zip", dict(op.inputs)),
    "sample": _mix,
    "round_robin": _mix,
    "pack": _pack,
    "map_batches": _whole_batches,
}


# Transforms.


def _apply(op: Apply) -> Any:
    """Shared transforms with only transforms between them were one object."""
    run = [op]
    while op.shared and isinstance(below := _input(run[0]), Apply):
        run.insert(0, below)
    while op.shared and not run[0].shared:
        del run[0]
    return _unary("Shared" if op.shared else "Deferred", run[0], tuple(map(_transform, run)))


def _transform(op: Apply) -> Any:
    below, ((name, arguments, _, format1),) = _input(op), op.identity().arguments["steps"]
    build = partial(_select, below.columns) if name == "select" else _TRANSFORMS.get(name)
    transform = _built(build, **arguments, **format1)
    transform.checked = below.columns is not None
    series = {"BatchFunction": "function", "_Part": "split"}.get(type(transform).__name__)
    if series := series or getattr(transform, "series", None):
        transform.ordinal = below.ordinals[series]
    return transform


def _name(step: str, fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return f"{step}({getattr(fn, '__name__', type(fn).__name__)})"


def _row_function(name: str, step: str, fn: Any, rng: bool, on_error: str, max_errors: Any) -> Any:
    series, one_to_one = "random" if rng else "function", step == "map" and on_error != "skip"
    return _new(name, _name(step, fn), fn, rng, series, _policy(on_error, max_errors), one_to_one)


def _filter(expression: Any = None, **arguments: Any) -> Any:
    if arguments:
        return _row_function("Filter", "filter", **arguments)
    stored = pa.ipc.open_file(expression.__reduce__()[1][0]).schema
    text = stored.to_string(truncate_metadata=False)
    fields = re.findall(r"^field_ref: '(.*)'$", text, re.MULTILINE)
    reads = _set(*fields) if fields and len(fields) == text.count("field_ref: ") else None
    return _new("Where", f"filter({' '.join(str(expression).split()):.60})", expression, reads)


def _map_batches(**arguments: Any) -> Any:
    if arguments.keys() == {"encoder"}:
        rules = _encoder(**arguments["encoder"].arguments)._rules
        return _new("_Encode", rules, _set(*rules), _set(*rules))
    return _predict(**arguments) if "model" in arguments else _batch_function(**arguments)


def _batch_function(fn: Any, format: str, batch_rows: int, rowwise: bool) -> Any:
    return _new("BatchFunction", _name("map_batches", fn), batch_rows, fn, format, rowwise, None)


def _select(known: Iterable[str] | None, names: tuple[str, ...]) -> Any:
    writes = None if known is None else _set(*known) - _set(*names)
    return _new("Select", names, f"select({', '.join(names)})", _set(*names), writes)


def _split(low: int, high: int, by: str | None) -> Any:
    name = f"split({low / 2**53:.4g} to {high / 2**53:.4g}{f', by {by}' * bool(by)})"
    return _new("_Part", name, low, high, by, _set(by))


def _tokenize(tokenizer: str, found: dict[str, Any], column: str, into: str, **rest: Any) -> Any:
    names = "eos max_length loss_on chat_template template_variables tools"
    eos, max_length, loss_on, templates, variables, tools = _pop(rest, names)
    chat = templates and _new("Chat", templates, variables, found["added"])
    name, *tokens = _pop(found, "name prefix suffix added eos pad fallback_reason")
    encoder = _new("Pretrained", name, tokenizer, *tokens) if tokenizer else _new("Bytes")
    labels = [] if loss_on is None else ["labels"]
    columns = column, into, tools, labels, _set(column, tools), _set(column, tools, into, *labels)
    return _new("Tokenize", *columns, encoder, chat, eos["text"], eos["chat"], max_length)


def _media(step: str, arguments: dict[str, Any], also_writes: str | None = None) -> list[Any]:
    names = "column into on_error max_errors max_file_bytes folder"
    column, into, on_error, max_errors, max_file_bytes, folder = _pop(arguments, names)
    columns = column, into, f"{step}({column})", _set(column), _set(into, also_writes)
    files = _Parts("Fetcher", [int(max_file_bytes)]), _Parts("Cells", [folder])
    return [*columns, _policy(on_error, max_errors), on_error != "skip", *files]


def _decode_image(format: str, decoder: str, channels_first: bool, **rest: Any) -> Any:
    if format not in ("numpy", "pil"):
        raise OpaqueError("the release lacked this format")
    framing = _new("Framing", *_pop(rest, "size crop flip scale ratio crop_fraction", last=False))
    gray, *decoding = _pop(rest, "gray interpolation background max_pixels", last=False)
    layout = _new("media.layout.Layout", 1 if gray else 3, channels_first, *rest.pop("normalize"))
    series = "random" if framing.flip or framing.crop == "random" else None
    pictures = _new("pictures.Decoder", framing, gray, *decoding)
    own = format == "pil", decoder == "device", framing, layout, series, pictures
    return _new("DecodeImage", *_media("decode_image", rest), *own)


def _decode_audio(sample_rate: int | None, **rest: Any) -> Any:
    decoding = _pop(rest, "mono max_duration max_file_duration", last=False)
    rate_column = f"{rest['into']}_sample_rate" if sample_rate is None else None
    decoder = _new("sounds.Decoder", sample_rate, *decoding)
    return _new("DecodeAudio", *_media("decode_audio", rest, rate_column), rate_column, decoder)


_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "map": partial(_row_function, "Map", "map"),
    "flat_map": partial(_row_function, "FlatMap", "flat_map"),
    "filter": _filter,
    "map_batches": _map_batches,
    "rename": lambda mapping: _new(
        "Rename", mapping, _set(*mapping), _set(*mapping, *mapping.values())
    ),
    "into": lambda into, value: _new("Constant", f"into({into})", into, value, _set(into)),
    "split": _split,
    "tokenize": _tokenize,
    "pack": lambda longest, too_long: _new("Prepare", longest, too_long),
    "read_bytes": lambda **arguments: _new("ReadBytes", *_media("read_bytes", arguments)),
    "decode_image": _decode_image,
    "decode_audio": _decode_audio,
}


# Encoders and tree models. Their identities hold what their files hold.


def _encoder(columns: Mapping[str, dict[str, Any]]) -> Any:
    def rule(kind: str, **fields: Any) -> Any:
        if kind == "scale":
            return _new("Scaling", *_pop(fields, "center spread fill dtype"))
        return _new("Numbering", *_pop(fields, "values lists"))

    return _new("Encoder", {name: rule(**saved) for name, saved in columns.items()})


def _model(booster: Any, history: Any, layout: Any) -> Any:
    return _new("Model", booster, history, layout and _layout(**layout))


def _layout(features: Any, label: Any, complete: bool, base_margin: Any, missing: Any) -> Any:
    def feature(name: str, kind: str, width: int, vocabulary: list[Any], optional: bool) -> Any:
        codes = {value: code for code, value in enumerate(vocabulary)}
        return _new("Feature", name, kind, width, _new("Vocabulary", vocabulary, codes), optional)

    features, label = tuple(feature(**each) for each in features), label and feature(**label)
    return _new("trees.layout.Layout", features, label, complete, base_margin, missing)


def _predict(model: Any, classes: Any) -> Any:
    layout = _layout(**model.arguments["layout"])
    names = tuple(each.name for each in layout.features)
    categorical = tuple(each.name for each in layout.features if each.kind == "category")
    sparse = tuple(each.name for each in layout.features if each.kind == "sparse")
    kinds = categorical, sparse or ("indices", "values")
    roles = _new("Roles", None, names, None, None, layout.base_margin, *kinds, layout.missing)
    reads = _set(layout.base_margin, *(each.name for each in layout.features if not each.optional))
    return _new("_Predict", layout, roles, reads, classes, model.format1["booster"], False, {})
