"""Has a package's C++ code call libsievelet_torch directly.

PyTorch's proxy executor copies an operator's schema and boxes each argument twice, in every call,
which takes longer than the operator's own work on the host. A package still falls back on it where
no program has linked that library, as in Python.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V

_WRITER = "generate_fallback_kernel_with_runtime_lookup_aot"
#: A call of the proxy executor. Later releases wrap it in a check of its result.
_PROXY = re.compile(
    r"(AOTI_TORCH_ERROR_CODE_CHECK\()?aoti_torch_proxy_executor_call_function\((.*)\)(?(1)\));"
)
#: Its last arguments are those of the proxy executor.
_DEFINITION = """
#include <initializer_list>
extern "C" __attribute__((weak)) void sievelet_torch_call(
    const char*, const double*, size_t, const char* const*, size_t, const AtenTensorHandle*,
    size_t);
static void call_sievelet(
    const char* name, std::initializer_list<double> numbers,
    std::initializer_list<const char*> texts, AOTIProxyExecutorHandle proxy, int node,
    int int_count, int64_t* ints, int tensor_count, AtenTensorHandle* tensors) {
  if (sievelet_torch_call != nullptr) {
    sievelet_torch_call(name, numbers.begin(), numbers.size(), texts.begin(), texts.size(),
                        tensors, tensor_count);
  } else {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_proxy_executor_call_function(
        proxy, node, int_count, ints, tensor_count, tensors));
  }
}
"""


def _flattened(kind: Any, value: Any) -> Iterable[Any]:
    if isinstance(kind, torch.OptionalType):
        yield value is not None
        yield from () if value is None else _flattened(kind.getElementType(), value)
    elif isinstance(kind, torch.ListType):
        yield len(value or ())
        for item in value or ():
            yield from _flattened(kind.getElementType(), item)
    elif not isinstance(kind, torch.TensorType):
        yield value


def constants_of(operator: Any, arguments: Sequence[Any]) -> tuple[list[float], list[str]] | None:
    """All arguments but the tensors, as numbers and texts in the schema's order. An optional one
    follows a flag, and a list its length. None if a double cannot hold one, as a symbolic size."""
    schema = operator.overloadpacket.default._schema.arguments
    pairs = zip(schema, arguments, strict=True)
    items = [item for entry, value in pairs for item in _flattened(entry.type, value)]
    numbers = [item for item in items if not isinstance(item, str)]
    for number in numbers:
        limit = 2**53 if isinstance(number, int) else torch.inf
        if not isinstance(number, int | float) or not abs(number) < limit:
            return None
    return [float(number) for number in numbers], [item for item in items if isinstance(item, str)]


def direct_calls() -> Any:
    """A context for compiling. A release of PyTorch that writes its calls in another way keeps
    them."""
    plain: Any = getattr(CppWrapperCpu, _WRITER, None)

    def write(wrapper: Any, operator: Any, arguments: Any, *rest: Any, **keywords: Any) -> None:
        earlier = len(wrapper.lines)
        plain(wrapper, operator, arguments, *rest, **keywords)
        if getattr(operator, "namespace", None) != "sievelet" or V.graph.is_const_graph:
            return
        line = wrapper.lines[-1] if len(wrapper.lines) > earlier else None
        call = _PROXY.fullmatch(line) if isinstance(line, str) else None
        constants = constants_of(operator, arguments)
        if constants is None or call is None:
            return
        if not wrapper.header.contains("static void call_sievelet("):
            wrapper.header.splice(_DEFINITION)
        numbers, texts = (", ".join(map(json.dumps, items)) for items in constants)
        start = f'call_sievelet("{operator.overloadpacket.__name__}", {{{numbers}}}, {{{texts}}}, '
        wrapper.lines[-1] = f"{start}{call[2]});"

    return mock.patch.object(CppWrapperCpu, _WRITER, write, create=True)
