"""Draws the objects in photographs, as DETR finds them after `convert`, and times both models.

    python examples/detect_photos.py out photo.jpg more/*.jpg

`out` gets a picture for each photograph. The first few photographs also calibrate the model.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageColor, ImageDraw, ImageOps
from torch import Tensor

import sievelet as sv

MODEL = "facebook/detr-resnet-50"
CALIBRATION_PHOTOS = 8


class Detector(torch.nn.Module):
    """From normalized pixels to boxes, whose coordinates are shares of the width and height."""

    def __init__(self, model: Any, threshold: float) -> None:
        super().__init__()
        self.model = model
        self.threshold = threshold

    def forward(self, pixels: Tensor) -> Any:
        outputs = self.model(pixel_values=pixels)
        return sv.detect(
            outputs.pred_boxes,
            outputs.logits,
            box_format="cxcywh",
            activation="softmax",
            background=self.model.config.num_labels,
            multi_label=False,
            score_threshold=self.threshold,
            image_sizes=(1, 1),
            iou_threshold=0.9,
            max_out=100,
        )


def timed(detector: Any, batches: list[Tensor]) -> tuple[list[Any], float]:
    """Each photograph's detections, and the median milliseconds for one."""
    for _ in range(3 if batches[0].is_cuda else 1):  # compiles, and captures a CUDA graph
        detector(batches[0])
    results, times = [], []
    for pixels in batches:
        start = time.perf_counter()
        results.append([field[0].cpu() for field in detector(pixels)])
        times.append(1e3 * (time.perf_counter() - start))
    return results, statistics.median(times)


def draw(photo: Image.Image, found: Any, names: dict[int, str]) -> Image.Image:
    boxes, scores, classes, _, count = (field.tolist() for field in found)
    picture = photo.copy()
    pen, size = ImageDraw.Draw(picture), max(12, max(photo.size) // 45)
    for box, score, label in zip(boxes[:count], scores, classes, strict=False):
        corners = [share * side for share, side in zip(box, photo.size * 2, strict=True)]
        colour = ImageColor.getrgb(f"hsv({label * 137 % 360}, 70%, 100%)")
        pen.rectangle(corners, outline=colour, width=size // 5)
        place, text = (corners[0], corners[1]), f"{names[label]} {score:.2f}"
        pen.rectangle(pen.textbbox(place, text, font_size=size), fill=colour)
        pen.text(place, text, fill="black", font_size=size)
    return picture


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, help="a folder for the pictures")
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--model", default=MODEL, help="a DETR on the Hub, or its folder")
    parser.add_argument("--threshold", type=float, default=0.8, help="the least score to draw")
    parser.add_argument("--side", type=int, default=800, help="photographs are resized to this")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    names = [path.stem for path in arguments.photos]
    for path in arguments.photos:
        if not path.is_file():
            parser.error(f"{path} is no file")
        if names.count(path.stem) > 1:
            parser.error(f"two photographs are named {path.stem}; their pictures would be too")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = read_arguments()
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    photos = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in arguments.photos]
    processor = transformers.AutoImageProcessor.from_pretrained(arguments.model)
    size = {"height": arguments.side, "width": arguments.side}  # one shape, so one compilation
    batches = [
        processor(photo, size=size, return_tensors="pt").pixel_values.to(device, dtype)
        for photo in photos
    ]
    model = transformers.AutoModelForObjectDetection.from_pretrained(arguments.model, dtype=dtype)
    detector = Detector(model.to(device), arguments.threshold).eval()

    def prepared(backend: str) -> Any:
        if arguments.eager:
            return detector
        return torch.compile(detector, backend=backend, mode="reduce-overhead")

    original, before = timed(prepared("inductor"), batches)
    calibration = [{"pixel_values": pixels} for pixels in batches[:CALIBRATION_PHOTOS]]
    _, report = sv.torch.convert(model, calibration=calibration, compiled=not arguments.eager)
    torch.compiler.reset()
    results, after = timed(prepared("sievelet"), batches)

    arguments.out.mkdir(parents=True, exist_ok=True)
    for path, photo, found, old in zip(arguments.photos, photos, results, original, strict=True):
        target = arguments.out / f"{path.stem}.boxes.jpg"
        draw(photo, found, model.config.id2label).save(target, quality=92)
        print(f"{target}: {found[-1]} objects, and {old[-1]} before conversion")
    print(f"{sum(row.converted for row in report)} of {len(report)} layers were converted")
    print(f"a photograph took {before:.1f} ms on {device}, and now takes {after:.1f} ms")


if __name__ == "__main__":
    main()
