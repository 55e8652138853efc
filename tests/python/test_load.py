"""A server's life: many threads, many calls, and now and then too little memory."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sievelet as sv
from support import Foreign, crowded_boxes, on

THREADS = 8


def packed(rng, device, shape, vector=None, dtype="int8"):
    weight = on(device, rng.normal(size=shape) / shape[1] ** 0.5, "float16")
    if vector:
        weight *= sv.prune(weight, 0.75, vector=vector)
    return sv.pack(sv.quantize(weight, axis=0) if dtype == "int8" else weight, vector=vector)


def block(rng, device, width):
    """A dense product, a sparse one and a pass, with values in the workspace between them."""
    graph = sv.Graph(device)
    x = graph.input("x", ["batch", "tokens", width], "float16")
    hidden = graph.gelu(graph.linear(x, packed(rng, device, (2 * width, width))))
    y = graph.linear(hidden, packed(rng, device, (width, 2 * width), 32)) + x
    graph.set_outputs({"y": graph.softmax(y)})
    return graph


def check_threads_agree(device, call, inputs):
    """Each thread has a stream and an input of its own, and must get what one thread alone gets."""
    expected = [call(x) for x in inputs]
    if device == "cuda":
        torch.cuda.synchronize()
    start = threading.Barrier(THREADS)

    def work(x, y):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            start.wait()
            results = [call(x) for _ in range(100 if device == "cuda" else 3)]
            return all(torch.equal(result, y) for result in results)

    with ThreadPoolExecutor(THREADS) as pool:
        assert list(pool.map(work, inputs, expected)) == [True] * THREADS


def tokens_for_each_thread(rng, device, width):
    """From one token to hundreds, so that different kernels run side by side."""
    return [
        on(device, rng.normal(size=(1, 1 + 2 * i**3, width)), "float16") for i in range(THREADS)
    ]


@pytest.mark.parametrize(
    ("vector", "dtype"),
    [(None, "int8"), (32, "int8"), (16, "float16"), (64, "float16"), (1, "float16")],
)
def test_threads_share_a_weight(device, rng, vector, dtype):
    w = packed(rng, device, (256, 2048), vector, dtype)
    inputs = tokens_for_each_thread(rng, device, 2048)
    check_threads_agree(device, lambda x: sv.linear(x, w), inputs)


def test_threads_share_a_graph(device, rng):
    graph = block(rng, device, 256)
    inputs = tokens_for_each_thread(rng, device, 256)
    check_threads_agree(device, lambda x: graph.run({"x": x})["y"], inputs)


def test_threads_suppress_side_by_side(device, rng):
    inputs = [[on(device, x) for x in crowded_boxes(rng, 1 + 900 * i)] for i in range(THREADS)]
    check_threads_agree(device, lambda image: sv.nms(*image, 0.5), inputs)


def host_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def device_bytes():
    """What the driver has given this process or, in a container that hides that, what torch has."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    mebibytes = dict(line.split(", ") for line in lines).get(str(os.getpid()), "")
    return int(mebibytes) << 20 if mebibytes.isdigit() else torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_memory_stays_flat_over_100_000_calls_of_changing_shapes(rng):
    dense, sparse = packed(rng, "cuda", (64, 64)), packed(rng, "cuda", (64, 64), 16, "float16")
    graph = block(rng, "cuda", 64)
    tokens = on("cuda", rng.normal(size=(40, 1000, 64)), "float16")
    boxes, scores = (on("cuda", part) for part in crowded_boxes(rng, 1000))

    def five_calls_each(shapes):
        for batch, count in shapes:
            x = tokens[:batch, :count]
            sv.linear(x, dense, None, sv.Epilogue().gelu().add(x))
            sv.linear(x, sparse)
            sv.quantize(x, axis=(0, 1))
            graph.run({"x": x})
            sv.nms(boxes[:count], scores[:count], 0.5)
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated(), device_bytes(), host_bytes()

    # No shape comes twice, so anything that is kept for each would show.
    shapes = [(1 + i // 1000, 1 + i % 1000) for i in rng.permutation(40_000).tolist()]
    five_calls_each([(40, 1000)])
    allocated, on_device, on_host = five_calls_each(shapes[:4000])
    after = five_calls_each(shapes[4000:24_000])
    assert after[0] == allocated
    assert after[1] - on_device <= 4 << 20  # torch's cache grows by 2 MiB at a time
    assert after[2] - on_host < 1 << 20  # ten bytes a call


def enormous(*shape):
    return torch.ones(shape[-1], dtype=torch.float16, device="cuda").expand(shape)


@pytest.mark.gpu
@pytest.mark.parametrize("short_of", ["result", "workspace", "graph's workspace", "indices"])
@pytest.mark.parametrize(
    ("kind", "error"),
    [(lambda tensor: tensor, torch.OutOfMemoryError), (Foreign, MemoryError)],
    ids=["torch's memory", "our own"],
)
def test_running_out_of_memory_is_an_error_to_go_on_from(rng, short_of, kind, error):
    """Each call asks for a terabyte at once, so it fails without taking anyone else's memory."""
    wide, deep = packed(rng, "cuda", (2**15, 16)), packed(rng, "cuda", (1, 2**15))
    graph = sv.Graph("cuda")
    x = graph.input("x", [None, 16], "float16")
    graph.set_outputs({"y": graph.linear(graph.linear(x, wide), deep)})
    call = {
        "result": lambda n: sv.linear(kind(enormous(n, 16)), wide),
        "workspace": lambda n: sv.linear(kind(enormous(n, 2**15)), deep),
        "graph's workspace": lambda n: graph.run({"x": kind(enormous(n, 16))})["y"],
        "indices": lambda n: sv.nms_padded(
            kind(enormous(n, 4096, 4)), kind(enormous(n, 4096)), 0.5
        )[0],
    }[short_of]

    before = torch.from_dlpack(call(3))
    with pytest.raises(error, match="out of memory"):
        call(2**25)
    assert torch.equal(torch.from_dlpack(call(3)), before)
