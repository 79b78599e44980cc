"""How an operation's parameters are spread over the flat arguments of an operator, by their annotations.

`flatten` runs while PyTorch traces, and `rebuild` each time that the operator runs.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
import torch

from sparsemla import masks
from sparsemla._registry import STRUCTURES, Operation
from sparsemla._types import Bits64, CacheScale, IndexQueries, Keys, PagedCache, Tensor

_SIDES = ("left", "right")
_NUMBERS = ("w", "causal")
# The parameters and the members of structures that a call of an operator may leave out, each as "owner.name".
_DEFAULTED = (
    *(f"append_pooled.{name}" for name in ("kpool", "overlap", "norm", "rotation")),
    *(f"index_scores.{name}" for name in ("relu", "groups", "within")),
    *(f"select.{name}" for name in ("relu", "groups", "within", "block", "first", "last", "entry_k")),
    "Keys.block",
    "PagedCache.value_scale",
    "PagedCache.values",
    "attention.gate",
    "attention.softcap",
)


def expect(name: str, value: object, classes: Any, expected: str) -> None:
    if not isinstance(value, classes):
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be {expected}")


class Parameter:
    """One argument, of a type that schemas know."""

    def __init__(self, schema_type: str, classes: Any, expected: str) -> None:
        self.schema_type, self.classes, self.expected = schema_type, classes, expected

    def declare(self, name: str, optional: bool = False) -> list[str]:
        return [f"{self.schema_type}{'?' if optional else ''} {name}"]

    def flatten(self, name: str, value: Any) -> list[Any]:
        expect(name, value, self.classes, self.expected)
        return [value]

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        return next(arguments)


class Flag(Parameter):
    def __init__(self) -> None:
        super().__init__("bool", object, "anything")

    def flatten(self, name: str, value: Any) -> list[Any]:
        return [bool(value)]


class Integer(Parameter):
    def __init__(self) -> None:
        super().__init__("SymInt", (int, np.integer, torch.SymInt), "an integer")


class Word(Integer):
    """64 bits, which may come unsigned."""

    def flatten(self, name: str, value: Any) -> list[Any]:
        (word,) = super().flatten(name, value)
        return [word - 2**64 if 2**63 <= word < 2**64 else word]


class Composite(Parameter):
    """A parameter that takes several arguments."""

    def __init__(self, members: dict[str, Parameter]) -> None:
        self.members = members

    def declare(self, name: str, optional: bool = False) -> list[str]:
        return [entry for key, member in self.members.items() for entry in member.declare(f"{name}_{key}", optional)]


class Optional(Parameter):
    """None stands in each of the arguments of a parameter that is left out."""

    def __init__(self, given: Parameter) -> None:
        self.given, self.count = given, len(given.declare(""))

    def declare(self, name: str, optional: bool = False) -> list[str]:
        return self.given.declare(name, optional=True)

    def flatten(self, name: str, value: Any) -> list[Any]:
        return [None] * self.count if value is None else self.given.flatten(name, value)

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        if self.count == 1:
            return next(arguments)
        own = tuple(itertools.islice(arguments, self.count))
        return None if own[0] is None else self.given.rebuild(iter(own))  # A structure's first member is required.


class Defaulted(Parameter):
    """Its first argument has the parameter's default, and any others have None."""

    def __init__(self, given: Parameter, default: Any) -> None:
        self.given, self.default = given, default

    def declare(self, name: str, optional: bool = False) -> list[str]:
        first, *others = self.given.declare(name, optional)
        return [f"{first}={self.default!r}", *(f"{entry.removesuffix('=None')}=None" for entry in others)]

    def flatten(self, name: str, value: Any) -> list[Any]:
        return self.given.flatten(name, value)

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        return self.given.rebuild(arguments)


class Structure(Composite):
    def __init__(self, structure: type, members: dict[str, Parameter]) -> None:
        super().__init__(members)
        self.structure = structure

    def flatten(self, name: str, value: Any) -> list[Any]:
        if self.structure is Keys and isinstance(value, PagedCache):
            value = Keys(value)
        expect(name, value, self.structure, f"a {self.structure.__name__}")
        flat = []
        for key, member in self.members.items():
            flat += member.flatten(f"{name}.{key}", getattr(value, key))
        return flat

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        return self.structure(**{key: member.rebuild(arguments) for key, member in self.members.items()})


def tensor(alias: str = "") -> Parameter:
    """A tensor. One that the operator writes to has an alias, a letter of its own."""
    return Parameter(f"Tensor({alias}!)" if alias else "Tensor", torch.Tensor, "a PyTorch tensor")


TENSOR = tensor()
OPTIONAL_TENSOR = Optional(TENSOR)
INTEGER = Integer()
REAL = Parameter("float", (int, float, np.integer, np.floating, torch.SymInt, torch.SymFloat), "a number")
TEXT = Parameter("str", str, "a string")


class E4m3OrBf16(Parameter):
    """The operator also takes the bytes of e4m3 as uint8, because opcheck cannot compare e4m3 tensors."""

    def __init__(self) -> None:
        super().__init__("Tensor", torch.Tensor, "a PyTorch tensor")

    def flatten(self, name: str, value: Any) -> list[Any]:
        flat = super().flatten(name, value)
        if value.dtype not in (torch.float8_e4m3fn, torch.bfloat16):
            raise TypeError(f"{name} has type {value.dtype}, but must be float8_e4m3fn, or bfloat16 for a bf16 cache")
        return flat

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        q = next(arguments)
        return q.view(torch.float8_e4m3fn) if q.dtype == torch.uint8 else q


class LatentAndRope(Composite):
    """A tensor, or the pair `(latent, rope)`. Errors name its members with `prefix`."""

    def __init__(self, prefix: str) -> None:
        super().__init__({"latent": TENSOR, "rope": OPTIONAL_TENSOR})
        self.latent, self.rope = f"{prefix}latent", f"{prefix}rope"

    def flatten(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, (tuple, list)):
            return [*TENSOR.flatten(name, value), None]
        if len(value) != 2:
            raise ValueError(f"{name} has {len(value)} entries, but must be a tensor or ({self.latent}, {self.rope})")
        return TENSOR.flatten(f"{name}.{self.latent}", value[0]) + TENSOR.flatten(f"{name}.{self.rope}", value[1])

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        latent, rope = next(arguments), next(arguments)
        return latent if rope is None else (latent, rope)


class Blocks(Composite):
    """The pair `(ids, size)`."""

    def __init__(self) -> None:
        super().__init__({"ids": TENSOR, "size": INTEGER})

    def flatten(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise TypeError(f"{name} is of type {type(value).__name__}, but must be the pair (ids, size)")
        return TENSOR.flatten(f"{name}.ids", value[0]) + INTEGER.flatten(f"{name}.size", value[1])

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        return next(arguments), next(arguments)


class PerRow(Composite):
    """A number, or a tensor with one entry a row."""

    def __init__(self, number: Parameter) -> None:
        super().__init__({"number": Optional(number), "tensor": OPTIONAL_TENSOR})

    def flatten(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            return [None, value]
        return [*self.members["number"].flatten(name, value), None]

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        number, values = next(arguments), next(arguments)
        return number if values is None else values


class PerHead(PerRow):
    """A number or None, which has the parameter's own name, or a tensor with one entry for each key head."""

    def declare(self, name: str, optional: bool = False) -> list[str]:
        return [f"float? {name}", f"Tensor? {name}_tensor=None"]


class MaskSteps(Parameter):
    """A mask, or None: the kinds of its parts in prefix order, then their integers, then their tensors."""

    def __init__(self) -> None:
        self.members = {kind: tuple(mask.__match_args__) for kind, mask in masks._BY_KIND.items()}

    def declare(self, name: str, optional: bool = False) -> list[str]:
        return [f"str {name}_kinds", f"SymInt[] {name}_integers", f"Tensor[] {name}_tensors"]

    def flatten(self, name: str, value: Any) -> list[Any]:
        kinds, integers, tensors = [], [], []
        waiting = [] if value is None else [value]
        while waiting:
            mask = waiting.pop()
            if not isinstance(mask, masks.Mask) or mask._kind not in self.members:
                raise TypeError(f"{name} is of type {type(mask).__name__}, but must be built from sparsemla.masks")
            kinds.append(mask._kind)
            for key in self.members[mask._kind]:
                member = getattr(mask, key)
                if key == "w":
                    integers += INTEGER.flatten(f"{name}.w", member)
                elif key == "causal":
                    integers.append(1 if member else 0)
                elif key not in _SIDES:
                    tensors += TENSOR.flatten(f"{name}.{key}", member)
            if isinstance(mask, (masks._Both, masks._Either)):
                waiting += [mask.right, mask.left]
        return [" ".join(kinds), integers, tensors]

    def rebuild(self, arguments: Iterator[Any]) -> Any:
        kinds, integers, tensors = next(arguments).split(), iter(next(arguments)), iter(next(arguments))
        return self._next_part(kinds, integers, tensors) if kinds else None

    def _next_part(self, kinds: list[str], integers: Iterator[int], tensors: Iterator[torch.Tensor]) -> masks.Mask:
        kind = kinds.pop(0)
        members = [
            self._next_part(kinds, integers, tensors)
            if key in _SIDES
            else next(integers if key in _NUMBERS else tensors)
            for key in self.members[kind]
        ]
        return masks._BY_KIND[kind](*members)


_BY_ANNOTATION: dict[Any, Parameter] = {
    bool: Flag(),
    int: INTEGER,
    float: REAL,
    str: TEXT,
    CacheScale: PerHead(REAL),
    Bits64: Word(),
    IndexQueries: E4m3OrBf16(),
    masks.Mask | None: MaskSteps(),
    tuple[Tensor, int]: Blocks(),
}


def _parameter(path: str, annotation: Any, updates: tuple[str, ...]) -> Parameter:
    if annotation in _BY_ANNOTATION:
        return _BY_ANNOTATION[annotation]
    if get_origin(annotation) is Literal:
        return TEXT
    if annotation == Tensor | tuple[Tensor, Tensor]:
        return LatentAndRope("q_" if path == "q" else "")
    if annotation is Tensor:
        return tensor(chr(ord("a") + updates.index(path))) if path in updates else TENSOR
    if annotation in STRUCTURES:
        defaults = {field.name: field.default for field in dataclasses.fields(annotation)}
        return Structure(annotation, _members(annotation, f"{path}.", defaults, updates))

    options = set(get_args(annotation))
    if Keys in options:
        options.discard(PagedCache)  # A bare cache is flattened as Keys.
    given = options - {NoneType}
    if len(given) == 2 and Tensor in given:
        return PerRow(_parameter(path, (given - {Tensor}).pop(), updates))
    if len(given) != 1:
        raise TypeError(f"{path} is annotated as {annotation}, which no operator can take")
    parameter = _parameter(path, given.pop(), updates)
    return Optional(parameter) if NoneType in options else parameter


def _members(owner: Any, prefix: str, defaults: dict[str, Any], updates: tuple[str, ...]) -> dict[str, Parameter]:
    hints, members = get_type_hints(owner, include_extras=True), {}
    for name, default in defaults.items():
        member = _parameter(prefix + name, hints[name], updates)
        members[name] = Defaulted(member, default) if f"{owner.__name__}.{name}" in _DEFAULTED else member
    return members


def parameters_of(operation: Operation) -> dict[str, Parameter]:
    """The parameters before `out`, `backend` and `workspace`."""
    listed = inspect.signature(operation.function).parameters
    defaults = {name: listed[name].default for name in listed if name not in ("out", "backend", "workspace")}
    return _members(operation.function, "", defaults, operation.updates)
