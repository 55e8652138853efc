"""cuDNN's int8 convolution, through the graph API of the wheel `nvidia-cudnn-frontend`."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Plan = Callable[[Tensor, Tensor], Tensor]


@functools.cache
def _handle() -> Any:
    return importlib.import_module("cudnn").create_handle()


def int8_plans(
    x: Tensor, w: Tensor, geometry: dict[str, int], terms: tuple[Tensor, Tensor] | None = None
) -> list[Plan]:
    """Every plan that cuDNN offers, from int8 to int8; none without the wheel.

    With `terms`, the sums get a scale and a bias for each channel, and a ReLU.
    """
    if importlib.util.find_spec("cudnn") is None:
        return []
    cudnn = importlib.import_module("cudnn")
    types = cudnn.data_type
    graph = cudnn.pygraph(
        handle=_handle(),
        io_data_type=types.INT8,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
    )
    image, weight = graph.tensor_like(x), graph.tensor_like(w)
    pairs = {name: [number] * 2 for name, number in (geometry | {"dilation": 1}).items()}
    result = graph.conv_fprop(image, weight, compute_data_type=types.INT32, **pairs)
    constants = {}
    if terms is not None:
        vectors = [term.view(1, 1, 1, -1).permute(0, 3, 1, 2) for term in terms]
        scale, bias = map(graph.tensor_like, vectors)
        constants = {scale: vectors[0], bias: vectors[1]}
        result = graph.relu(graph.bias(graph.mul(result.set_data_type(types.INT32), scale), bias))
    result.set_output(True).set_data_type(types.INT8)
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
    except cudnn.cudnnGraphNotSupportedError:
        return []

    def execute(index: int, workspace: Tensor, x: Tensor, w: Tensor) -> Tensor:
        y = torch.empty(
            result.get_dim(), dtype=torch.int8, device=x.device, memory_format=torch.channels_last
        )
        cudnn.set_stream(_handle(), torch.cuda.current_stream().cuda_stream)
        arrays = constants | {image: x, weight: w, result: y}
        graph.execute_plan_at_index(arrays, workspace, index, handle=_handle())
        return y

    plans: list[Plan] = []
    for index in range(graph.get_execution_plan_count()):
        with contextlib.suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError):
            graph.build_plan_at_index(index)
            size = graph.get_workspace_size_plan_at_index(index)
            plans.append(functools.partial(execute, index, x.new_empty(max(size, 1))))
    return plans
