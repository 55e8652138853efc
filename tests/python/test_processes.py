"""Forked and spawned workers, and Ctrl-C."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import sievelet as sv
from support import crowded_boxes, on

FORKS = """
import os, signal, numpy as np, sievelet as sv
a = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)

def work():
    return sv.linear(a, sv.pack(sv.quantize(a, axis=0)))

def fork(generations):
    if os.fork() == 0:
        signal.alarm(30)
        is_right = all(np.array_equal(work(), expected) for _ in range(2))
        os._exit(int(not is_right or (generations > 1 and fork(generations - 1) != 0)))
    return os.wait()[1]

sv.set_num_threads({threads_before})
expected = work()
{also}
sv.set_num_threads(3)
assert fork(2) == 0
assert np.array_equal(work(), expected)
"""


@pytest.mark.parametrize(
    ("threads_before", "also"),
    [(3, ""), (1, "import torch; torch.set_num_threads(3); torch.ones(1 << 20).exp()")],
    ids=["our threads", "PyTorch's threads"],
)
def test_a_forked_child_works_after_its_parent_has_used_threads(threads_before, also):
    script = FORKS.format(threads_before=threads_before, also=also)
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def weights_of_each_form(device, rng):
    floats = on(device, rng.normal(size=(64, 96)), "float32")
    sparse = floats * sv.prune(floats, 0.5, vector=16)
    q = sv.quantize(floats, axis=0)
    return [
        (sv.pack(q), None),
        (sv.pack(sv.quantize(floats, axis=0, dtype="uint8", symmetric=False)), None),
        (sv.pack(q, gate=q), sv.Epilogue().gate("silu")),
        (sv.pack(sparse.bfloat16()), None),
        (sv.pack(sparse, vector=1), None),
    ]


def test_a_pickled_weight_gives_the_same_bits(device, rng):
    for w, epilogue in weights_of_each_form(device, rng):
        back, back_epilogue = pickle.loads(pickle.dumps((w, epilogue)))
        x = on(device, rng.normal(size=(5, 96)), "float32" if "int8" in w.dtype else w.dtype)
        assert repr(back) == repr(w)
        assert torch.equal(sv.linear(x, back, None, back_epilogue), sv.linear(x, w, None, epilogue))
        dense = back.to_dense()
        assert isinstance(dense.values if isinstance(dense, sv.Quantized) else dense, torch.Tensor)


def small_graph(w, device="cpu"):
    graph = sv.Graph(device)
    x = graph.input("x", ("tokens", w.shape[1]), "float32")
    graph.set_outputs({"y": graph.relu(graph.linear(x, w))})
    return graph


def test_a_graph_is_pickled_and_copied(device, rng):
    graph = small_graph(weights_of_each_form(device, rng)[0][0], device)
    inputs = {"x": on(device, rng.normal(size=(5, 96)), "float32")}
    for other in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph), copy.copy(graph)):
        assert other.device == graph.device
        assert torch.equal(other.run(inputs)["y"], graph.run(inputs)["y"])
    with pytest.raises(ValueError, match="set_outputs"):
        pickle.dumps(sv.Graph())


def test_a_new_process_takes_pickles(rng):
    x = rng.normal(size=(8, 8)).astype(np.float32)
    w = sv.pack(sv.quantize(x, axis=0))
    script = """
import pickle, sys
x, q, w, graph = pickle.load(sys.stdin.buffer)
import sievelet as sv
assert "torch" not in sys.modules
pickle.dump((sv.linear(q, w), graph.run({"x": x})["y"]), sys.stdout.buffer)
"""
    sent = pickle.dumps((x, sv.quantize(x, axis=0), w, small_graph(w)))
    run = subprocess.run([sys.executable, "-c", script], input=sent, stdout=-1, check=True)
    product, rectified = pickle.loads(run.stdout)
    assert np.array_equal(product, sv.linear(x, w))
    assert np.array_equal(rectified, product.clip(0))


def long_soft_nms(rng, counts):
    boxes, scores = crowded_boxes(rng, 200_000)
    scores = np.broadcast_to(scores, (len(counts), len(scores)))
    return lambda: sv.soft_nms(boxes, scores, counts=np.array(counts), score_threshold=None)


def long_product(rng):
    w = sv.pack(np.ones((4096, 4096), np.float32))
    x = np.broadcast_to(np.float32(1), (16_384, 4096))
    return lambda: sv.linear(x, w, out_dtype="float16")


LONG_CALLS = {
    "soft_nms": lambda rng: long_soft_nms(rng, [200_000]),
    "soft_nms on another thread's image": lambda rng: long_soft_nms(rng, [1, 200_000]),
    "linear": long_product,
}


@pytest.fixture
def interrupt_soon():
    """Sends SIGINT in a fifth of a second, to a given handler."""
    usual = signal.getsignal(signal.SIGINT)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    sv.set_num_threads(2)
    yield lambda handler: (signal.signal(signal.SIGINT, handler), timer.start())
    timer.cancel()
    signal.signal(signal.SIGINT, usual)
    sv.set_num_threads(torch.get_num_threads())


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call(rng, name, interrupt_soon):
    call = LONG_CALLS[name](rng)
    interrupt_soon(signal.default_int_handler)
    start = time.process_time()  # which a busy machine does not stretch
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.process_time() - start < 2
    assert sv.nms(np.ones((1, 4), np.float32), np.ones(1, np.float32), 0.5).tolist() == [0]


def test_a_handler_that_does_not_raise_lets_the_call_finish(rng, interrupt_soon):
    boxes, scores = crowded_boxes(rng, 4000)
    expected = sv.soft_nms(boxes, scores, score_threshold=None)
    handled = []
    interrupt_soon(lambda *_: handled.append(sv.nms(boxes, scores, 0.5)))
    while not handled:
        assert all(map(np.array_equal, sv.soft_nms(boxes, scores, score_threshold=None), expected))
    assert np.array_equal(handled[0], sv.nms(boxes, scores, 0.5))
