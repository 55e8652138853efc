from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

import sievelet as sv

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

HAS_GPU = "cuda:0" in sv.devices() and torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")
    torch.manual_seed(0)  # or a test's data depend on what its worker ran before


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(20240607)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(scope="session")
def shared():
    """The folder of real inputs and known answers, which is not part of the repository."""
    root = Path(__file__).resolve().parents[2]
    for folder in (root.parent / "shared", root / "build" / "shared"):
        if (folder / "nms" / "cases.json").exists():
            return folder
    pytest.skip("the shared data (../shared) is absent")
