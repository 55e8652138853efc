"""How close converted checkpoints stay to their float selves, on the CPU back end."""

import argparse
import copy
import math
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import sievelet as sv

from .provenance import current
from .report import Scores
from .results import Results

#: Arguments of `convert`, and whether it gets calibration inputs.
SETTINGS: dict[str, tuple[dict[str, Any], bool]] = {
    "default": ({}, False),
    "unrotated": ({"rotation": None}, False),
    "calibrated": ({}, True),
    "static": ({"activations": "static"}, True),
}
#: For the settings whose names do not say enough.
_HEADERS = {
    "unrotated": "`rotation=None`",
    "calibrated": "dynamic scales, calibrated",
    "static": "static scales",
}


def paragraphs(path: Path, count: int) -> list[str]:
    """Of 60 words or more, spread evenly over the file."""
    lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    long = [line for line in lines if len(line.split()) >= 60]
    return long[:: len(long) // count][:count]


def divergence(found: Tensor, exact: Tensor) -> float:
    """The mean Kullback-Leibler divergence of rows of log-probabilities."""
    return float(functional.kl_div(found, exact, reduction="batchmean", log_target=True))


def cosine(found: Tensor, exact: Tensor) -> float:
    return float(functional.cosine_similarity(found, exact).mean())


class Task:
    checkpoint: str
    kind: Any

    def __init__(self, text: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        self.model = self.kind.from_pretrained(self.checkpoint, dtype=torch.float32)
        self.calibration = self.batches(text / "wikitext2-valid.txt", 2)
        self.scored = self.batches(text / "wikitext2-test.txt", 4)

    def batches(self, path: Path, count: int) -> list[dict[str, Any]]:
        raise NotImplementedError

    def outputs(self, model: Any) -> Tensor:
        """Log-probabilities for each token."""
        return torch.cat([model(**b).logits.flatten(0, 1).log_softmax(1) for b in self.scored])

    def compare(self, found: Tensor, exact: Tensor) -> dict[str, str]:
        return {"KL divergence from float": f"{divergence(found, exact):#.2g}"}


class FlanT5(Task):
    """The encoder reads a paragraph's first 48 tokens, and the decoder is given the next 16."""

    checkpoint = "google/flan-t5-small"
    kind = transformers.AutoModelForSeq2SeqLM

    def batches(self, path: Path, count: int) -> list[dict[str, Any]]:
        ids = torch.tensor([t[:64] for t in self.tokenizer(paragraphs(path, 16 * count)).input_ids])
        source = functional.pad(ids[:, :48], (0, 1), value=self.tokenizer.eos_token_id)
        target = functional.pad(ids[:, 48:63], (1, 0), value=self.tokenizer.pad_token_id)
        return [
            {"input_ids": s, "decoder_input_ids": t, "use_cache": False}
            for s, t in zip(source.chunk(count), target.chunk(count), strict=True)
        ]


class SmolLM2(Task):
    """Windows of 512 tokens from the start of a split."""

    checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    kind = transformers.AutoModelForCausalLM

    def batches(self, path: Path, count: int) -> list[dict[str, Any]]:
        ids = self.tokenizer(path.read_text("utf-8-sig")[: 4096 * count]).input_ids
        windows = torch.tensor(ids[: 512 * count]).view(count, 1, 512)
        return [{"input_ids": window, "use_cache": False} for window in windows]

    def perplexity(self, outputs: Tensor) -> float:
        ids = torch.cat([batch["input_ids"] for batch in self.scored])
        predicted = outputs.view(*ids.shape, -1)[:, :-1].gather(2, ids[:, 1:, None])
        return math.exp(-predicted.mean())

    def compare(self, found: Tensor, exact: Tensor) -> dict[str, str]:
        ours, theirs = self.perplexity(found), self.perplexity(exact)
        return super().compare(found, exact) | {
            f"perplexity (float: {theirs:.2f})": f"{ours:.2f}",
            f"change in perplexity (float: {theirs:.2f})": f"{ours / theirs - 1:+.1%}",
        }


class MiniLM(Task):
    """Mean-pooled embeddings of each paragraph's first 48 tokens."""

    checkpoint = "sentence-transformers/all-MiniLM-L6-v2"
    kind = transformers.AutoModel

    def batches(self, path: Path, count: int) -> list[dict[str, Any]]:
        texts = paragraphs(path, 32 * count)
        ids = self.tokenizer(texts, truncation=True, max_length=48, return_tensors="pt").input_ids
        return [{"input_ids": part} for part in ids.chunk(count)]

    def outputs(self, model: Any) -> Tensor:
        return torch.cat([model(**batch).last_hidden_state.mean(1) for batch in self.scored])

    def compare(self, found: Tensor, exact: Tensor) -> dict[str, str]:
        return {"mean cosine to float's embeddings": f"{cosine(found, exact):.4f}"}


TASKS = {task.__name__: task for task in (FlanT5, SmolLM2, MiniLM)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fidelity", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds text/")
    parser.add_argument("--json", type=Path, help="where to write the table")
    options = parser.parse_args()
    if not (options.shared / "text").is_dir():
        parser.error(f"there is no folder {options.shared / 'text'}; see docs/accuracy.md")
    warnings.filterwarnings("ignore", "the converted model's output is off")
    scores = Scores("Transformers")
    for name in options.models:
        task = TASKS[name](options.shared / "text")
        exact = task.outputs(task.model)
        for setting in options.settings:
            arguments, is_calibrated = SETTINGS[setting]
            model, report = sv.torch.convert(
                copy.deepcopy(task.model),
                calibration=task.calibration if is_calibrated else None,
                min_speedup=0,
                **arguments,
            )
            measures = task.compare(task.outputs(model), exact)
            scores.add(task.checkpoint, _HEADERS.get(setting, setting), measures)
            reported = "" if report.error is None else f"; the report's error {report.error:.1%}"
            print(f"{task.checkpoint}, {setting}: done{reported}", flush=True)
    print(f"\n{scores.as_text().markdown()}")
    if options.json:
        Results([current(uses_gpu=False)], [scores.as_text()]).write(options.json)


if __name__ == "__main__":
    main()
