"""Prunes a text classifier gradually while distilling it from its dense self, then converts it.

    python examples/distil.py train.tsv out --sparsity 0.75

`train.tsv` has a header, then a sentence in the first column of each line; labels are not needed.
`out` gets the converted model, for `sv.torch.load`.
"""

import argparse
import copy
import csv
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

import sievelet as sv

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
#: The encoder's layers, in DistilBERT and in BERT's family. Only they are trained and pruned.
ENCODER = "*.layer.*"
BATCH_TOKENS = 4096
LEARNING_RATE = 3e-4
TEMPERATURE = 2.0
#: The share of the steps over which the masks shrink. The rest are left for recovery.
PRUNING_SHARE = 0.6
#: The share of tokens that are replaced by others, so that few sentences go a long way.
NOISE = 0.1

Tokens = Sequence[int]


def read_sentences(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [row[0] for row in rows if row][1:]


def batches(
    sentences: Sequence[Tokens], rng: random.Random, size: int = BATCH_TOKENS
) -> Iterator[torch.Tensor]:
    """Endless batches of token ids without padding, since the teacher can label any text.

    Each row is as long as some sentence or two, and is filled with sentences drawn at random.
    """
    start, end = sentences[0][0], sentences[0][-1]
    bodies = [tokens[1:-1] for tokens in sentences if len(tokens) > 2]
    stream = torch.tensor([token for body in bodies for token in body])
    starts = torch.tensor([0, *itertools.accumulate(map(len, bodies))][:-1])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def draw(values: torch.Tensor, *shape: int) -> torch.Tensor:
        return values[torch.randint(len(values), shape, generator=generator)]

    while True:
        length = (len(rng.choice(bodies)) + len(rng.choice(bodies))) // 8 * 8 + 6
        rows = max(1, size // (length + 2))
        ids = stream[(draw(starts, rows, 1) + torch.arange(length)) % len(stream)]
        replaced = torch.rand(rows, length, generator=generator) < NOISE
        ids = torch.where(replaced, draw(stream, rows, length), ids)
        yield torch.cat([torch.full((rows, 1), start), ids, torch.full((rows, 1), end)], dim=1)


def distillation_loss(student: Any, teacher: Any, ids: torch.Tensor) -> torch.Tensor:
    """How far the student's predictions and each layer's hidden states are from the teacher's."""
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
        with torch.no_grad():
            taught = teacher(ids, output_hidden_states=True)
        learnt = student(ids, output_hidden_states=True)
    ours, theirs = ((x.logits.float() / TEMPERATURE).log_softmax(-1) for x in (learnt, taught))
    loss = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) * TEMPERATURE**2
    ours, theirs = (torch.stack(x.hidden_states[1:]).float() for x in (learnt, taught))
    return loss + functional.mse_loss(ours, theirs) * len(ours)


def distil(
    teacher: Any,
    sentences: Sequence[Tokens],
    steps: int,
    batch_tokens: int = BATCH_TOKENS,
    **pruning: Any,
) -> Any:
    """A pruned copy of `teacher`. `pruning` holds arguments of `sv.torch.prune`."""
    data = (ids.to(teacher.device) for ids in batches(sentences, random.Random(0), batch_tokens))
    student = copy.deepcopy(teacher.eval())  # the noise in the text stands in for dropout
    for name, parameter in student.named_parameters():
        parameter.requires_grad = ".layer." in name
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 50, steps)

    masks = sv.torch.prune(
        student,
        steps=round(PRUNING_SHARE * steps),
        optimizer=optimizer,
        calibration=[next(data)],
        **pruning,
    )
    for step, ids in enumerate(itertools.islice(data, steps), 1):
        loss = distillation_loss(student, teacher, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0 or step == steps:
            print(
                f"step {step}/{steps}: loss {loss:.4f}, sparsity {masks.sparsity:.3f}", flush=True
            )
    masks.finish()
    return student


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", type=Path, help="a .tsv file with a header")
    parser.add_argument("out", type=Path, help="the folder for the converted model")
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--sparsity", type=float, default=0.75)
    parser.add_argument("--vector", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    try:
        sentences = read_sentences(options.sentences)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.sentences}: {error}")
    if not any(map(str.strip, sentences)):
        parser.error(f"{options.sentences} has no sentence below its header")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(sentences, truncation=True, max_length=128).input_ids
    student = distil(
        teacher.to(device),
        tokens,
        options.steps,
        sparsity={ENCODER: options.sparsity},
        vector=options.vector,
    )
    # The zeros are in the weights now, and convert finds them.
    student, report = sv.torch.convert(student, "int8", vector=options.vector, min_speedup=0)
    print(report)
    sv.torch.save(student, options.out)


if __name__ == "__main__":
    main()
