"""Functions and `Parameter`s in a file."""

from collections.abc import Sequence

from autodispatch._interop.files import graphs
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.networks import DTYPES
from autodispatch._interop.files.saving import Saving
from autodispatch._models.function.arguments import RESERVED
from autodispatch._models.function.function import Function, function_of, names_of
from autodispatch._models.parts.body import Body, Stream, body_of
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.parameter import Parameter
from autodispatch._models.parts.part import Part

#: A count of draws is kept as a float64.
_MOST_CALLS = 2**53


def describe_parameter(parameter: Parameter, saving: Saving) -> Fields:
    (part,) = trainee_of(parameter).parts
    fields: Fields = {TENSORS: {"value": saving.params(parameter).reshape(parameter.shape)}}
    return {"dtype": part.dtype.name, **fields} if part.has_dtype else fields


def read_parameter(entry: Entry) -> Parameter:
    dtype = entry.word("dtype", DTYPES) if "dtype" in entry else None
    return Parameter(entry.tensor("value", dtype or "float64", [...]), dtype)


def read_parts(entry: Entry) -> list[Part]:
    models = entry.objects("parts", Model)
    if any(isinstance(model, Function) for model in models):
        raise ValueError(f"its {entry.path}parts names a function, which is no part")
    return [trainee_of(model).parts[0] for model in models]


def _lengths(parts: Sequence[Part]) -> list[list[int]]:
    """A graph reads its parts by position, so a reader must lay them out as the writer did."""
    return [[part.footprint.n_params, part.footprint.n_weights] for part in parts]


def describe(function: Function, saving: Saving) -> Fields:
    body = body_of(function)
    fields: Fields = {
        "name": function.__name__,
        "dtype": body.graph.dtype,
        "parts": [*map(saving.place, body.owners)],
        "lengths": _lengths(body.parts),
        "arguments": names_of(function),
        "returns_tuple": body.returns_tuple,
        "graph": graphs.describe(body.graph),
    }
    if (stream := body.stream) is not None:
        fields["draws"] = {"key": stream.key.tolist(), "count": int(saving.value(stream, "count"))}
    return fields


def read(entry: Entry) -> Function:
    dtype, parts = entry.word("dtype", DTYPES), read_parts(entry)
    if not all(part.has_dtype and part.dtype.name == dtype for part in parts):
        raise ValueError(f"its {entry.path}parts are not all {dtype}, as the function is")
    entry.checked("lengths", lambda lengths: lengths == _lengths(parts), "those of its parts")
    graph = graphs.read(entry.entry("graph"), [part.footprint for part in parts], dtype)
    names, returns_tuple = entry.texts("arguments"), entry.flag("returns_tuple")
    if not len(names) == len(set(names) - set(RESERVED)) == len(graph.arguments):
        raise ValueError(f"its {entry.path}arguments are not one free name for each argument")
    if len(graph.results) > 1 and not returns_tuple:
        raise ValueError(f"its {entry.path}graph has several results, but it returns no tuple")
    stream = _read_stream(entry.entry("draws")) if graph.draws else None
    return function_of(Body(graph, parts, stream, returns_tuple), names, entry.text("name"))


def _read_stream(entry: Entry) -> Stream:
    if len(key := entry.wholes("key", 0, 2**32)) != 2:
        raise ValueError(f"its {entry.path}key has {len(key)} words, not 2")
    return Stream(key, entry.whole("count", 0, _MOST_CALLS))
