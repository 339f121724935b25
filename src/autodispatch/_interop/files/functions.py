"""Functions and `Parameter`s in a file."""

from collections.abc import Sequence

from autodispatch._graph.graph import Graph
from autodispatch._interop.files import graphs, streams
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.networks import DTYPES
from autodispatch._interop.files.saving import Saving
from autodispatch._models.function.arguments import RESERVED
from autodispatch._models.function.function import Function, function_of, names_of
from autodispatch._models.parts.body import Body, body_of
from autodispatch._models.parts.model import Model, trainee_of
from autodispatch._models.parts.parameter import Parameter
from autodispatch._models.parts.part import Part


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
        **_describe_body(body, saving),
    }
    if body.training is not None:
        fields["training"] = _describe_body(body.training, saving)
    return fields


def _describe_body(body: Body, saving: Saving) -> Fields:
    fields = {"graph": graphs.describe(body.graph)}
    if body.stream is not None:
        fields["draws"] = streams.describe(body.stream, saving)
    return fields


def read(entry: Entry) -> Function:
    dtype, parts = entry.word("dtype", DTYPES), read_parts(entry)
    if not all(part.has_dtype and part.dtype.name == dtype for part in parts):
        raise ValueError(f"its {entry.path}parts are not all {dtype}, as the function is")
    entry.checked("lengths", lambda lengths: lengths == _lengths(parts), "those of its parts")
    names, returns_tuple = entry.texts("arguments"), entry.flag("returns_tuple")
    body = _read_body(entry, parts, dtype, returns_tuple)
    graph = body.graph
    if not len(names) == len(set(names) - set(RESERVED)) == len(graph.arguments):
        raise ValueError(f"its {entry.path}arguments are not one free name for each argument")
    if len(graph.results) > 1 and not returns_tuple:
        raise ValueError(f"its {entry.path}graph has several results, but it returns no tuple")
    if "training" in entry:
        body.training = _read_body(entry.entry("training"), parts, dtype, returns_tuple)
        if _ends(body.training.graph) != _ends(graph):
            raise ValueError(f"its {entry.path}training has other arguments or results than it has")
    return function_of(body, names, entry.text("name"))


def _read_body(entry: Entry, parts: Sequence[Part], dtype: str, returns_tuple: bool) -> Body:
    graph = graphs.read(entry.entry("graph"), [part.footprint for part in parts], dtype)
    stream = streams.read(entry.entry("draws")) if graph.draws else None
    return Body(graph, parts, stream, returns_tuple)


def _ends(graph: Graph) -> list[object]:
    return [graph.arguments, *((node.dtype, shape) for node, shape in graph.results)]
