"""Whole models from C++: converted AOTInductor packages, beside float16 ones and the backend.

python -m bench.packages [bert-8x128 bert-32x512 resnet50-64]

It needs a build with SIEVELET_TORCH. Times are by the host's clock, without CUDA graphs.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sievelet as sv

_PROGRAM = Path(sv.__file__).parent / "bin" / "run_package"
_REPEATS = 200
CASES = ("bert-8x128", "bert-32x512", "resnet50-64")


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


def run_package(folder: Path) -> tuple[float, float]:
    """Microseconds, and the relative difference from the eager model's result."""
    files = [folder / name for name in ("model.pt2", "x.pt", "y.pt")]
    output = subprocess.check_output([_PROGRAM, *files, str(_REPEATS)], text=True)
    found, expected = torch.load(files[2])[0].float(), torch.load(folder / "eager.pt").float()
    return float(output.split()[0]), float((found - expected).norm() / expected.norm())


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as root:
            for converts in (False, True):
                write_package(case, converts, Path(root, str(converts)))
            (floats, _), (ours, error) = (run_package(Path(root, one)) for one in ("False", "True"))
        backend = host_microseconds(*compiled(case))
        print(
            f"{case}: {ours:.0f} µs from C++, {floats / ours:.2f}× the float16 package and "
            f"{backend / ours:.2f}× the backend; {error:.1%} from the eager result"
        )


if __name__ == "__main__":
    main()
