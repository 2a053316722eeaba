"""The public Python names: what the public modules export, and every class that their signatures lead to."""

import ast
import enum
import importlib
import inspect
from dataclasses import dataclass, field
from functools import cached_property

from tests.api import source

MODULES = (
    "blockmgr",
    "blockmgr.weights",
    "blockmgr.registry",
    "blockmgr.transfer.capabilities",
    "blockmgr.transfer.testing",
    "blockmgr.transfer.testing.strategies",
    "blockmgr.integrations.vllm",
    "blockmgr.integrations.sglang",
    "blockmgr.integrations.transformers",
)
# An engine loads these by name. Their methods are the engine's interface, and must be free to follow it.
PLUGINS = {"BlockmgrConnector", "BlockmgrStorage", "BlockmgrTrainerInitInfo", "load_weights"}
# Users get these from blockmgr and never make one, so their constructors are not public.
RETURNED = {
    *("BlockDigests", "CacheEvent", "PhysicalLayout", "Route", "TransferHandle", "TransferResult", "Digest"),
    *("Manifest", "Publication", "Update", "Export", "Notice", "Peers"),
    *("Capabilities", "Device", "Limits", "Row"),
}
_TYPING = ("Generic", "Protocol", "ReprEnum")
PROTOCOLS = {
    "__enter__": "`with`",
    "__await__": "`await`",
    "__len__": "`len`",
    "__iter__": "iteration",
    "__getitem__": "indexing",
    "__contains__": "`in`",
    "__add__": "`+`",
    "__radd__": "`+`",
    "__sub__": "`-`",
    "__eq__": "`==`",
    "__hash__": "`hash`",
}


@dataclass
class Entry:
    name: str
    kind: str
    doc: str = ""
    signature: str = ""
    """Names, kinds and defaults."""
    typed: str = ""
    """What follows the name in the reference: the signature or the type, with annotations."""
    bases: list = field(default_factory=list)
    members: list = field(default_factory=list)


class _Text(str):
    __repr__ = str.__str__


def default_text(value):
    """The same on every Python and in every process."""
    if isinstance(value, enum.Enum):
        return _Text(f"{type(value).__name__}.{value.name}")
    if isinstance(value, set | frozenset) and value:
        return _Text(f"{{{repr(sorted(value))[1:-1]}}}")
    if isinstance(value, int) and value and value % (1 << 20) == 0:
        shift = 20 if value % (1 << 30) else 30
        return _Text(f"{value >> shift} << {shift}")
    return _Text("..." if "<" in repr(value) and not isinstance(value, str) else repr(value))


def _ours(cls):
    return cls.__module__.startswith("blockmgr.")


def _doc(value):
    return inspect.cleandoc(value.__doc__ or "")


class _Reader:
    def __init__(self):
        self.mentioned, self.aliases = [], {}

    def type(self, annotation, module):
        annotation = getattr(annotation, "__forward_arg__", annotation)
        if not isinstance(annotation, str):
            return inspect.Parameter.empty
        return _Text(source.spell(annotation, module, self.mentioned, self.aliases))

    def signatures(self, function, bound=False):
        signature = inspect.signature(function)
        parameters = [
            parameter.replace(
                default=parameter.empty if parameter.default is parameter.empty else default_text(parameter.default),
                annotation=self.type(parameter.annotation, function.__module__),
            )
            for parameter in list(signature.parameters.values())[bound:]
            if not parameter.name.startswith("_")
        ]
        result = None if inspect.isclass(function) else signature.return_annotation
        typed = inspect.Signature(parameters, return_annotation=self.type(result, function.__module__))
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        return str(bare), str(typed).removesuffix(" -> None")

    def attribute(self, name, annotation, doc, module):
        known = self.type(annotation, module)
        return Entry(name, "attribute", doc, typed=f": {known}" if isinstance(known, str) else "")

    def members(self, cls):
        for name, (annotation, doc) in source.attributes(cls).items():
            if issubclass(cls, enum.Enum) and name in cls.__members__:
                yield Entry(name, f"member {cls[name].value!r}", doc, typed=f" = {cls[name].value!r}")
            elif not name.startswith("_"):
                yield self.attribute(name, annotation, doc, cls.__module__)
        _, body = source.definition(cls.__module__, cls.__name__)
        for name in (node.name for node in body.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
            value = vars(cls)[name]
            if name in PROTOCOLS:
                yield Entry(name, "protocol")
            elif name.startswith("_"):
                continue
            elif isinstance(value, property | cached_property):
                getter = value.fget if isinstance(value, property) else value.func
                yield self.attribute(name, getter.__annotations__["return"], _doc(getter), cls.__module__)
            elif isinstance(value, classmethod | staticmethod):
                yield Entry(name, "class method", _doc(value.__func__), *self.signatures(getattr(cls, name)))
            else:
                yield Entry(name, "method", _doc(value), *self.signatures(value, bound=True))

    def read_class(self, cls, exported):
        _, body = source.definition(cls.__module__, cls.__name__)
        kind = f"tuple of {', '.join(cls._fields)}" if hasattr(cls, "_fields") else "class"
        entry = Entry(cls.__name__, kind, ast.get_docstring(body) or "")
        entry.bases = [base for base in cls.__mro__[1:-1] if base.__name__[0] != "_" and base.__name__ not in _TYPING]
        lineage = [base for base in reversed(cls.__mro__) if _ours(base)]
        entry.members = list({member.name: member for base in lineage for member in self.members(base)}.values())
        made = any("__init__" in vars(base) or "__new__" in vars(base) for base in lineage)
        if exported and made and cls.__name__ not in RETURNED and not issubclass(cls, enum.Enum):
            entry.signature, entry.typed = self.signatures(cls)
            if any(getattr(node, "name", None) == "__init__" for node in body.body):
                entry.doc = f"{entry.doc}\n\n{_doc(cls.__init__)}".strip()
        return entry

    def read_export(self, module, name, seen):
        if name in PLUGINS:
            return Entry(name, "plugin", ast.get_docstring(source.definition(module.__name__, name)[1]) or "")
        value = getattr(module, name)
        if not callable(value):
            return Entry(name, "constant", source.constant_doc(module.__name__, name), typed=f" = {value!r}")
        if value in seen:
            return Entry(name, "alias")
        seen.add(value)
        if inspect.isclass(value):
            return self.read_class(value, exported=True)
        return Entry(name, "function", _doc(value), *self.signatures(value))


def read():
    """The entries of each public module, and the type aliases. Under "" are classes that no module exports."""
    reader, seen, modules = _Reader(), set(), {}
    for module in map(importlib.import_module, MODULES):
        modules[module.__name__] = [reader.read_export(module, name, seen) for name in module.__all__]
    modules[""] = []
    for cls in reader.mentioned:  # Reading one can mention more.
        if cls not in seen:
            seen.add(cls)
            modules[""].append(reader.read_class(cls, exported=False))
    return modules, reader.aliases
