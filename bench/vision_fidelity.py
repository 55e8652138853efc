"""How close converted convolutional checkpoints stay to their float selves, on the CPU back end."""

import argparse
import contextlib
import copy
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import sievelet as sv
from sievelet.torch._explain import interpreter
from sievelet.torch._fusion import fuse

from .provenance import current
from .report import Scores
from .results import Results

_STATIC = {"activations": "static"}
#: Arguments of `convert`, and whether the model runs under the backend, where residuals are int8.
SETTINGS: dict[str, tuple[dict[str, Any], bool]] = {
    "dynamic": ({}, False),
    "static": (_STATIC, False),
    "static-compiled": (_STATIC, True),
    "static-unsmoothed": (_STATIC | {"smoothing": None}, False),
}
_HEADERS = {
    "dynamic": "default",
    "static": "static scales, eager",
    "static-compiled": "static scales, compiled",
    "static-unsmoothed": "static scales, no smoothing",
}


def photographs(folder: Path, count: int | None = None) -> dict[int, Image.Image]:
    paths = sorted(folder.glob("*.jpg"))[:count]
    return {int(path.stem): Image.open(path).convert("RGB") for path in paths}


class ResNet:
    """Every layer is converted, the stem and the classifier too."""

    checkpoint = "timm/resnet50.a1_in1k"

    def __init__(self, images: Path, count: int | None) -> None:
        import timm
        from timm.data.config import resolve_model_data_config
        from timm.data.transforms_factory import create_transform

        model: Any = timm.create_model(f"hf_hub:{self.checkpoint}", pretrained=True).eval()
        self.model = model.to(memory_format=torch.channels_last)
        prepare = create_transform(**resolve_model_data_config(self.model))
        self.calibration, self.scored = (
            torch.stack(
                [prepare(each) for each in photographs(images / name, most).values()]
            ).split(8)
            for name, most in (("train", None), ("val", count))
        )
        self.exact = self._outputs(self.model)

    def _outputs(self, model: Callable[..., Tensor]) -> Tensor:
        return torch.cat([model(batch).log_softmax(1) for batch in self.scored])

    def score(self, model: Callable[..., Tensor]) -> dict[str, str]:
        found = self._outputs(model)
        divergence = functional.kl_div(found, self.exact, reduction="batchmean", log_target=True)
        agreement = (found.argmax(1) == self.exact.argmax(1)).float().mean()
        return {
            "KL divergence from float": f"{divergence.item():#.2g}",
            "images that keep float's class": f"{agreement:.0%}",
        }


class Detr:
    """Only the backbone is converted. Each photograph keeps its size."""

    checkpoint = "facebook/detr-resnet-50"

    def __init__(self, images: Path, count: int | None) -> None:
        import transformers

        self.annotations = images / "val.json"
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.checkpoint)
        self.detector = transformers.AutoModelForObjectDetection.from_pretrained(self.checkpoint)
        self.model = self.detector.model.backbone.model.to(memory_format=torch.channels_last)
        self.calibration = list(map(self._pixels, photographs(images / "train").values()))
        self.scored = photographs(images / "val", count)
        self.exact = self._mean_average_precision()

    def _pixels(self, image: Image.Image) -> Any:
        return self.processor(image, do_resize=False, return_tensors="pt").pixel_values

    def _mean_average_precision(self) -> float:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        rows = []
        for number, image in self.scored.items():
            outputs, sizes = self.detector(self._pixels(image)), [image.size[::-1]]
            (found,) = self.processor.post_process_object_detection(outputs, 0.0, sizes)
            corner, far = found["boxes"].chunk(2, 1)
            scores, labels = found["scores"][:, None], found["labels"][:, None]
            ids = torch.full_like(scores, number)
            rows.append(torch.cat([ids, corner, far - corner, scores, labels], 1))
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO(self.annotations)
            evaluation = COCOeval(truth, truth.loadRes(torch.cat(rows).numpy()), "bbox")
            evaluation.params.imgIds = list(self.scored)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return float(100 * evaluation.stats[0])

    def score(self, model: nn.Module) -> dict[str, str]:
        self.detector.model.backbone.model = model
        return {f"mAP (float: {self.exact:.2f})": f"{self._mean_average_precision():.2f}"}


TASKS = {task.__name__: task for task in (ResNet, Detr)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.vision_fidelity", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--images", type=int, help="score only so many")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds images/")
    parser.add_argument("--json", type=Path, help="where to write the table")
    options = parser.parse_args()
    if not (options.shared / "images").is_dir():
        parser.error(f"there is no folder {options.shared / 'images'}; see docs/accuracy.md")
    scores = Scores("Convolutional networks")
    for name in options.models:
        task: Any = TASKS[name](options.shared / "images", options.images)
        for setting in options.settings:
            arguments, is_compiled = SETTINGS[setting]
            model, report = sv.torch.convert(
                copy.deepcopy(task.model),
                calibration=task.calibration if arguments else None,
                min_speedup=0,
                **arguments,
            )
            smoothed = sum(any("smoothed" in note for note in row.notes) for row in report)
            if is_compiled:  # the backend's passes, without the time that generating code takes
                model = torch.compile(model, backend=interpreter(fuse))
            scores.add(task.checkpoint, _HEADERS[setting], task.score(model))
            print(f"{task.checkpoint}, {setting}: done; {smoothed} layers smoothed", flush=True)
    print(f"\n{scores.as_text().markdown()}")
    if options.json:
        Results([current(uses_gpu=False)], [scores.as_text()]).write(options.json)


if __name__ == "__main__":
    main()
