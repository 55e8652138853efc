"""Whole models from C++: converted AOTInductor packages, beside float16 ones and the backend.

It needs a build with SIEVELET_TORCH. Times are by the host's clock, without CUDA graphs.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sievelet as sv

from .report import Table

_PROGRAM = Path(sv.__file__).parent / "bin" / "run_package"
_REPEATS = 200
CASES = {
    "BERT-base, 8 × 128": "bert-8x128",
    "BERT-base, 32 × 512": "bert-32x512",
    "ResNet-50, 64 images, static scales": "resnet50-64",
}
TITLE = "AOTInductor packages from C++, host clock"
PEERS = ("a float16 package", "the `sievelet` backend")


class _Encoder(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        kind: Any = transformers.BertModel
        self.bert = kind(kind.config_class(), add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Any:
        return self.bert(tokens).last_hidden_state


def made(case: str, converts: bool) -> tuple[nn.Module, Tensor]:
    """With random weights."""
    torch.manual_seed(0)
    name, _, size = case.partition("-")
    shape = [int(extent) for extent in size.split("x")]
    options: dict[str, Any] = {}
    if name == "bert":
        model: Any = _Encoder().eval().half().cuda()
        x = torch.randint(30000, shape, device="cuda")
    else:
        import torchvision

        last = torch.channels_last
        model = torchvision.models.get_model(name).eval().half().to("cuda", memory_format=last)
        x = torch.randn(*shape, 3, 224, 224).half().to("cuda", memory_format=last)
        options = {"activations": "static", "calibration": [x]}
    if converts:
        sv.torch.convert(model, min_speedup=0, progress=False, **options)
    return model, x


@torch.no_grad()
def write_package(case: str, converts: bool, folder: Path) -> None:
    model, x = made(case, converts)
    folder.mkdir(parents=True)
    torch.save((x.cpu(),), folder / "x.pt")
    torch.save(model(x).cpu(), folder / "eager.pt")
    program = torch.export.export(model, (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))


def run_package(folder: Path) -> float:
    """Its microseconds, if its result is near the eager model's."""
    files = [folder / name for name in ("model.pt2", "x.pt", "y.pt")]
    output = subprocess.check_output([_PROGRAM, *files, str(_REPEATS)], text=True)
    found, expected = torch.load(files[2])[0].float(), torch.load(folder / "eager.pt").float()
    if not (distance := float((found - expected).norm() / expected.norm())) < 0.1:
        raise AssertionError(f"the package in {folder} is off by {distance}")
    return float(output.split()[0])


@torch.no_grad()
def compiled(case: str) -> tuple[Any, Tensor]:
    model, x = made(case, True)
    function = torch.compile(model, backend="sievelet")
    function(x)
    return function, x


@torch.no_grad()
def host_microseconds(function: Any, x: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_REPEATS):
        function(x)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / _REPEATS


def run(options: argparse.Namespace) -> Iterator[Table]:
    table = Table(TITLE)
    for work, case in CASES.items():
        with tempfile.TemporaryDirectory() as root, torch.device("cpu"):
            for converts in (False, True):
                write_package(case, converts, Path(root, str(converts)))
            floats, ours = (run_package(Path(root, one)) for one in ("False", "True"))
            backend = host_microseconds(*compiled(case))
        table.add(work, ours, dict(zip(PEERS, (floats, backend), strict=True)))
    yield table
