"""`torch.export` archives, read without the paths by which `torch.export.load` runs a file's code."""

import functools
import json
import re
import types
import typing
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils._sympy import functions as shape_functions

from armc.errors import InputError
from armc.frontend.files import check_integrity, check_node_count, could_run_code, records
from armc.frontend.pickles import import_optional, load_pickle

_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchao|torchvision)\.(?!from_file\.|save\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|map_impl|scan|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)"
    r"|torch\.sym_(int|float|ite|max|min|not|sqrt)|math\.(ceil|floor|trunc)"
)
_REGISTERED_BY = {
    b"torch.ops.quantized_decomposed.": "torch.ao.quantization.fx._decomposed",
    b"torch.ops.torchao.": "torchao.quantization.quant_primitives",
    b"torch.ops.torchvision.": "torchvision",
}
_SHAPE_WORDS = {
    *shape_functions.__all__,
    *("Add", "Mul", "Pow", "Integer", "Rational", "Max", "Min", "And", "Or", "Not", "Equality", "Unequality"),
    *("GreaterThan", "LessThan", "StrictGreaterThan", "StrictLessThan", "True", "False", "true", "false"),
}
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
_ESCAPES_QUOTES = re.compile(r"""['"\\\r\n{}]""")
_PAYLOADS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")


def is_export_archive(names: set[str]) -> bool:
    return bool(names & {"archive_format", "serialized_exported_program.json"})


def load_archive(path: Path, trust: bool, code: types.ModuleType | None) -> ExportedProgram:
    """The archive's program on the CPU. Its guard code and any packaged binaries are left unread."""
    with zipfile.ZipFile(path) as archive:
        entries = records(archive)

        def read(name: str) -> bytes:
            return archive.read(entries[name])

        def admit(request: str) -> None:
            if not trust:
                raise could_run_code(path, request)

        if "archive_format" in entries and "models/model.json" not in entries:
            raise InputError(f"{path} holds no exported program named 'model'. Save one with torch.export.save.")
        payloads = [json.loads(read(name))["config"] for name in _PAYLOADS if name in entries]
        if len(payloads) < 2 or any(item["use_pickle"] for payload in payloads for item in payload.values()):
            admit("unrestricted unpickling of its weights or constants")
            check_integrity(path)
            with path.open("rb") as file:
                return torch.export.load(file)

        text = read("models/model.json")
        check_node_count(text.count(b'"target":'))
        document = json.loads(text, object_hook=_neutralize) | {"guards_code": []}
        for request in _requests(document):
            admit(request)
        for namespace, module in _REGISTERED_BY.items():
            if namespace in text:
                import_optional(module)
        _check_operators_exist(document, path)

        tensors = []
        for folder, payload in zip(("data/weights/", "data/constants/"), payloads, strict=True):
            storages = {item["path_name"]: bytearray(read(folder + item["path_name"])) for item in payload.values()}
            tensors.append({name: _tensor(storages[item["path_name"]], item) for name, item in payload.items()})
        stored_example = read("data/sample_inputs/model.pt")

    example = load_pickle(stored_example, trust=trust, code=code) if stored_example else None
    graph = _typed(schema.ExportedProgram, document)
    program = serialize.ExportedProgramDeserializer().deserialize(graph, tensors[0], tensors[1])
    program._example_inputs = example
    return program


def _neutralize(item: dict[str, Any]) -> dict[str, Any]:
    """Move every device to the CPU, and make the call signature independent of the author's classes."""
    if item.keys() == {"type", "index"} and item["type"] != "meta":
        return {"type": "cpu", "index": None}
    for key in item.keys() & {"in_spec", "out_spec"}:
        protocol, tree = json.loads(item[key])
        item[key] = json.dumps([protocol, _plain_tree(tree)])
    return item


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """Torch imports the modules that other containers name, and pastes dictionary keys into generated code."""
    kind, context = tree["type"], tree["context"]
    if kind not in _CONTAINERS:
        kind, context = "builtins.tuple", "null"
    elif kind and (keys := json.loads(context)):
        context = json.dumps([key if type(key) is int else _ESCAPES_QUOTES.sub("_", str(key)) for key in keys])
    return {"type": kind, "context": context, "children_spec": [_plain_tree(t) for t in tree["children_spec"]]}


def _requests(item: Any, key: str = "", in_node: bool = False) -> Iterator[str]:
    """Whatever in the graph's text would reach `eval`, generated code or a function that is no tensor operator."""
    if isinstance(item, dict):
        for name, value in item.items():
            if name not in ("metadata", "in_spec", "out_spec") or key.endswith("_values"):
                yield from _requests(value, name, name == "nodes" or (in_node and name != "as_graph"))
    elif isinstance(item, list):
        for value in item:
            yield from _requests(value, key, in_node)
    elif not isinstance(item, str):
        return
    elif key in ("target", "as_operator"):
        if not _OPERATOR.fullmatch(item):
            yield f"a call to {item}"
    elif key == "expr_str":
        bare = re.sub(r"Symbol\('\w+'|Float\('[-+.e\d]+'|, \w+=(?=True|False|\d)", " ", item, flags=re.ASCII)
        if not set(re.findall(r"[^-\d(), ][^(), ]*", bare)) <= _SHAPE_WORDS:
            yield f"the shape expression {item!r}"
    elif key in ("name", "as_name", "forward_arg_names", "user_input_name"):
        if item and not item.isidentifier():
            yield f"the name {item!r}"
    elif _ESCAPES_QUOTES.search(item) and not (in_node and key in ("as_string", "as_strings")):
        yield f"the name {item!r}"


def _check_operators_exist(document: dict[str, Any], path: Path) -> None:
    resolve = serialize.GraphModuleDeserializer().deserialize_operator
    for target in sorted({node["target"] for node in document["graph_module"]["graph"]["nodes"]}):
        if isinstance(resolve(target), str):
            raise InputError(f"{path} uses {target}, which torch lacks. Add --code FILE.py that registers it.")


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind, vars(schema))


def _typed(kind: Any, item: Any) -> Any:
    """JSON as torch's schema classes. Torch's own converter takes most of a load's time, resolving annotations."""
    if not isinstance(item, dict | list):
        return float(item) if kind is float else item
    if type(None) in typing.get_args(kind):
        return _typed(typing.get_args(kind)[0], item)
    if isinstance(item, list):
        return [_typed(typing.get_args(kind)[0], element) for element in item]
    if typing.get_origin(kind) is dict:
        return {key: _typed(typing.get_args(kind)[1], value) for key, value in item.items()}
    known = _field_types(kind)
    build: Any = getattr(kind, "create", kind)  # unions are made by `create`
    return build(**{name: _typed(known[name], value) for name, value in item.items() if name in known})


def _tensor(storage: bytearray, item: dict[str, Any]) -> torch.Tensor:
    meta = item["tensor_meta"]
    dtype = serialize.deserialize_scalar_type(meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    flat = torch.frombuffer(storage, dtype=dtype) if storage else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return torch.nn.Parameter(tensor, meta["requires_grad"]) if item["is_param"] else tensor
