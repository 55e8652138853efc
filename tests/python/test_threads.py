"""The CPU's threads, beside Python's and PyTorch's."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sievelet as sv
from support import crowded_boxes


@pytest.fixture(autouse=True)
def _restore_threads():
    usual = torch.get_num_threads()
    yield
    torch.set_num_threads(usual)
    sv.set_num_threads(usual)


@pytest.fixture
def layer(rng):
    w = sv.pack(sv.quantize(rng.normal(size=(512, 512)).astype(np.float32), axis=0))
    x = rng.normal(size=(200, 512)).astype(np.float32)
    out = np.empty_like(x)
    return lambda tokens=200: sv.linear(x[:tokens], w, out=out[:tokens])


def threads_started_by(*calls):
    """For each call in turn, on a thread that has no pool yet."""

    def threads():
        # One listing can skip a thread while those of an earlier pool are ending.
        return {name for _ in range(5) for name in os.listdir("/proc/self/task")}

    def count(call):
        before = threads()
        call()
        return len(threads() - before)

    with ThreadPoolExecutor(1) as pool:
        return list(pool.map(count, calls))


def test_a_small_call_stays_on_its_thread_and_others_keep_one_pool(layer):
    tiny = sv.pack(np.ones((16, 16), np.float32))
    sv.set_num_threads(6)
    calls = (lambda: sv.linear(np.ones(16, np.float32), tiny), layer, lambda: layer(1), layer)
    assert threads_started_by(*calls) == [0, 5, 0, 0]


def test_torch_keeps_its_count_and_lends_its_threads(layer):
    torch.set_num_threads(3)
    sv.set_num_threads(2)
    layer()
    assert torch.get_num_threads() == 3
    sv.set_num_threads(3)
    assert threads_started_by(lambda: torch.ones(1 << 20), layer) == [2, 0]


def test_python_runs_during_a_call(layer):
    asked, answered = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: asked.wait() and answered.set())
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a call can let the other thread in
    try:
        other.start()
        asked.set()
        assert any(layer() is not None and answered.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(usual)
        other.join()


@pytest.mark.parametrize("images", [1, 2, 5])
def test_detections_do_not_depend_on_the_threads(rng, images):
    boxes, _ = crowded_boxes(rng, 3000)
    scores = rng.normal(size=(images, 3000, 40)).astype(np.float32)
    found = []
    for threads in (1, 4):
        sv.set_num_threads(threads)
        found.append(
            sv.detect(boxes, scores, activation="softmax", score_threshold=0.1, max_out=2500)
        )
    assert found[0].count.min() > 500
    assert all(map(np.array_equal, *found))
