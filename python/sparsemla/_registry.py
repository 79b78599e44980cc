"""The lists of operations and structures, from whose signatures the frameworks' own descriptions are derived."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

# The shape and the type of each result. Sizes may be symbolic, and a type is a name or that of a tensor.
Results: TypeAlias = list[tuple[tuple[Any, ...], Any]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operation(NamedTuple):
    function: Callable[..., Any]
    results: Callable[..., Results] | None
    updates: tuple[str, ...]


OPERATIONS: dict[str, Operation] = {}
STRUCTURES: list[type] = []


def operation(
    *, results: Callable[..., Results] | None = None, updates: tuple[str, ...] = ()
) -> Callable[[_Function], _Function]:
    """List a public function as an operation that frameworks can trace. The function itself is not wrapped.

    It must pass all its parameters, in order and by position, to its namesake in `dispatch.operations()`.

    Args:
        results: Describes the results of a call on fake tensors, whose arguments it takes by name. A wrong argument
            must get through, to be reported when the operation runs.
        updates: The tensors that it writes in place, such as "cache.data".
    """

    def add(function: _Function) -> _Function:
        OPERATIONS[function.__name__] = Operation(function, results, updates)
        return function

    return add
