"""The short tables that open the README and the performance page, taken from the long ones."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .provenance import Provenance
from .report import TextTable
from .results import stored


@dataclass(frozen=True)
class Source:
    """The times against `peer`, in those tables of `file` whose titles contain `title`."""

    file: str
    peer: str
    title: str = ""


@dataclass(frozen=True)
class Headline:
    """The cells before a speed-up, which comes from the source's rows that match `rows`."""

    cells: tuple[str, ...]
    source: Source
    rows: str = ""

    def speedups(self) -> list[float]:
        peer = self.source.peer
        found = [
            row.peers[peer] / row.ours
            for table in stored(self.source.file).timings(self.source.title)
            for row in table.rows
            if peer in row.peers and re.search(self.rows, row.work)
        ]
        if not found:
            raise LookupError(f"no stored row is found for {self}")
        return found

    def provenance(self) -> Sequence[Provenance]:
        return stored(self.source.file).provenance


@dataclass(frozen=True)
class Summary:
    header: tuple[str, ...]
    headlines: list[Headline]
    #: The least and the greatest speed-up, in place of the geometric mean.
    shows_range: bool = False

    def _speedup(self, headline: Headline) -> str:
        found = headline.speedups()
        mean = statistics.geometric_mean(found)
        shown = (min(found), max(found)) if self.shows_range else (mean,)
        return " to ".join(dict.fromkeys(f"{each:.{1 if each >= 10 else 2}f}×" for each in shown))

    def as_text(self) -> TextTable:
        lines = [[*each.cells, self._speedup(each)] for each in self.headlines]
        return TextTable("Headlines", [*self.header, "speed-up"], lines)

    def caption(self) -> str:
        """Short, since the long tables have the rest."""
        runs = [run for each in self.headlines for run in each.provenance()]
        commits = ", ".join(dict.fromkeys(f"`{run.commit}`" for run in runs))
        names = dict.fromkeys(run.hardware.split(",")[0] for run in runs)
        fullest = [name for name in names if sum(name in other for other in names) == 1]
        return f"Measured at {commits}. Hardware: {'; '.join(fullest)}."


_LARGE = Source("transformers", "`torch.compile`, float16")
_SMALL = Source("transformers", "float16")
_NETWORKS = Source("networks", "`torch.compile`, float16")
_DETECTORS = Source("detectors", "torchvision, float16, compiled")
_CPU = Source("cpu_models", "PyTorch float32", "with every instruction")
_AVX2 = Source("cpu_models", "PyTorch float32", "held to AVX2")
_NOT_STATIC = "^(?!.*static)"

_MODELS = [
    Headline(("BERT-base, 32 × 128 with a mask", "default"), _LARGE, "mask$"),
    Headline(("ViT-L, 4 blocks, 32 images", "default"), _LARGE, "^ViT-L"),
    Headline(("Llama-8B, 2 blocks, a prompt of 2,048", "default"), _LARGE, "prompt of 2,048$"),
    Headline(("Llama-8B, 4 blocks, decoding one sequence", "default"), _LARGE, "decoding 1 "),
    Headline(
        ("Whisper-small's encoder, 4 blocks, 8 clips", "default"),
        _SMALL,
        "^Whisper.*8 ×.*compiled, CUDA",
    ),
    Headline(("ResNet-50, 64 images", "default"), _NETWORKS, "^ResNet.*dynamic"),
    Headline(
        ("ResNet-50, 64 images", "static scales, calibrated"), _NETWORKS, "^ResNet-50, 64 images$"
    ),
    Headline(("Llama-8B, 2 blocks, a prompt of 2,048", "pruned to 2:4"), _LARGE, "2,048, 2:4"),
    Headline(
        ("Faster R-CNN, 8 images, from pixels to boxes", "static scales, `padded_detector`"),
        _DETECTORS,
        "^Faster.*int8, batch 8",
    ),
]
_KERNELS = [
    Headline(
        ("int8 layer with bias, ReLU and a residual, 19 shapes", "`x` is already int8", peer),
        Source("int8", peer, "fused"),
    )
    for peer in ("CUTLASS, bare", "cuBLAS fp16, bare")
] + [
    Headline(
        ("2:4 int8 layer with bias and ReLU, 9 shapes", "`x` is already int8", "cuSPARSELt, bare"),
        Source("two_four", "cuSPARSELt, bare", "int8"),
    ),
    Headline(
        ("column vectors of 128 at 4096³, float16", "75% sparse, `x` feature-major", "cuBLAS fp16"),
        Source("sparse", "cuBLAS fp16"),
        "^`spmm`, V = 128, density 0.25, 4096 ×",
    ),
    Headline(
        ("NMS on real detectors' outputs", "by the host's clock", "torchvision"),
        Source("nms", "torchvision", "real"),
    ),
]
_BY_KIND = [
    Headline(("Llama-8B, decoding 1 or 16 sequences", "GPU"), _LARGE, "decoding"),
    Headline(
        ("Llama-8B, Qwen3-4B, Gemma-2B and GPT-2-large, reading prompts", "GPU"),
        _LARGE,
        r"prompts? of [\d,]+$",
    ),
    Headline(
        ("BERT-base, BERT-large, ModernBERT, ViT-L and DINOv2", "GPU"),
        _LARGE,
        "padding mask$|^BERT-large|^Modern|^ViT-L|^DINO",
    ),
    Headline(("diffusion transformers of Flux's size", "GPU"), _LARGE, "Flux"),
    Headline(
        ("T5, MPNet, Swin and unmasked RoBERTa, which gain most in attention", "GPU"),
        _LARGE,
        "^T5|^MPNet|^Swin|^RoBERTa",
    ),
    Headline(
        ("MiniLM, BERT-base, ViT-B and Whisper-small, from one input to a large batch", "GPU"),
        _SMALL,
        "compiled, CUDA",
    ),
    Headline(("ResNet-50 and a U-Net", "GPU"), _NETWORKS, "^(ResNet|U-Net).*dynamic"),
    Headline(("MiniLM, BERT, ViT, Whisper and ResNet-50", "CPU"), _CPU, _NOT_STATIC),
    Headline(("the same models", "CPU held to AVX2"), _AVX2, _NOT_STATIC),
]
_BY_MODE = [
    Headline(("eager", "no"), _SMALL, "eager$"),
    Headline(("eager", "yes"), _SMALL, "eager, CUDA"),
    Headline(("compiled", "no"), _SMALL, "compiled$"),
]

SUMMARIES = {
    "models": Summary(("model", "conversion"), _MODELS),
    "kernels": Summary(("work", "conditions", "peer"), _KERNELS),
    "kinds": Summary(("model", "device"), _BY_KIND, shows_range=True),
    "modes": Summary(("small models on the GPU", "in a CUDA graph"), _BY_MODE, shows_range=True),
}
