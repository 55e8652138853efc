"""The trained models of `bench.accuracy`, their data, and how each is scored."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sievelet._progress import progress

from . import fidelity
from .architectures import Whole
from .model_cases import Case

Scores = dict[str, Any]


class Sst2:
    """DistilBERT on SST-2. Training phrases calibrate and train, but for the last thousand, on
    which choices are made. The dev set is only ever scored."""

    title = "DistilBERT"
    checkpoint = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    measure = "accuracy on SST-2"
    #: Ruined models would crowd the others into a corner of the plot.
    least_plotted = 85
    skip = ("pre_classifier", "classifier")
    timed = Case(Whole, "DistilBERT", 6, 32, 128)

    def __init__(self, text: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        self.dev, self.labels = self._read(text / "sst2-dev.tsv")
        phrases, _ = self._read(text / "sst2-train.tsv")
        self.training, self.held_out = phrases[:-1000], self._long(phrases[-1000:])[:200]

    def _read(self, path: Path) -> tuple[list[list[int]], Tensor]:
        rows = [line.split("\t") for line in path.read_text("utf-8-sig").splitlines()[1:]]
        tokens = self.tokenizer([sentence for sentence, _ in rows]).input_ids
        return tokens, torch.tensor([int(label) for _, label in rows])

    @staticmethod
    def _long(phrases: list[list[int]]) -> list[list[int]]:
        """Most phrases are a few words, unlike the sentences that the model is for."""
        return [tokens for tokens in phrases if len(tokens) >= 16]

    def load(self) -> Any:
        return transformers.AutoModelForSequenceClassification.from_pretrained(self.checkpoint)

    def calibration(self) -> list[Any]:
        phrases = sorted(self._long(self.training)[:320], key=len)
        return [
            self.tokenizer.pad({"input_ids": phrases[first : first + 40]}, return_tensors="pt")
            for first in range(0, len(phrases), 40)
        ]

    @staticmethod
    def _predict(model: Any, sentences: list[list[int]]) -> Tensor:
        """Log-probabilities. Sentences of one length go together, so that nothing is padded."""
        found = torch.empty(len(sentences), 2)
        for length in progress(sorted(set(map(len, sentences))), "scoring"):
            chosen = [index for index, tokens in enumerate(sentences) if len(tokens) == length]
            found[chosen] = model(torch.tensor([sentences[i] for i in chosen])).logits
        return found.log_softmax(1)

    @functools.cached_property
    def _dense(self) -> tuple[Any, Tensor]:
        model = self.load()
        return model, self._predict(model, self.held_out)

    def score(self, model: Any) -> Scores:
        right = self._predict(model, self.dev).argmax(1) == self.labels
        ours, dense = self._predict(model, self.held_out), self._dense[1]
        divergence = fidelity.divergence(ours, dense)
        return {self.measure: 100 * float(right.float().mean()), "divergence": divergence}

    def layer_errors(self, model: Any) -> dict[str, float]:
        """Each encoder layer's relative output error, on the dense model's held-out inputs to it.
        The rows must be in their first order."""
        dense, errors = self._dense[0], {}
        phrases = torch.tensor([tokens[:15] for tokens in self.held_out])
        phrases = nn.functional.pad(phrases, (0, 1), value=self.tokenizer.sep_token_id)

        def compare(name: str, _: nn.Module, inputs: tuple[Tensor], exact: Tensor) -> None:
            errors[name] = float((model.get_submodule(name)(*inputs) - exact).norm() / exact.norm())

        hooks = [
            module.register_forward_hook(functools.partial(compare, name))
            for name, module in dense.named_modules()
            if isinstance(module, nn.Linear) and name not in self.skip
        ]
        dense(phrases)
        for hook in hooks:
            hook.remove()
        return errors


class _General:
    """A general-purpose model of `bench.fidelity`, scored as it is there."""

    kind: Any
    least_plotted = 0
    skip = ()

    def __init__(self, text: Path) -> None:
        self.task, self.text = self.kind(text), text
        with torch.no_grad():
            self.exact = self.task.outputs(self.task.model)

    def load(self) -> Any:
        return copy.deepcopy(self.task.model)

    def calibration(self) -> Any:
        """Pruning needs more tokens than a layer has inputs."""
        return self.task.batches(self.text / "wikitext2-valid.txt", 16)


class Embeddings(_General):
    title = "MiniLM"
    kind = fidelity.MiniLM
    measure = "cosine to float"
    timed = Case(Whole, "MiniLM", 6, 128, 128)

    def score(self, model: Any) -> Scores:
        return {self.measure: fidelity.cosine(self.task.outputs(model), self.exact)}


class Language(_General):
    title = "SmolLM2"
    kind = fidelity.SmolLM2
    measure = "perplexity"
    timed = Case(Whole, "SmolLM2", 4, 16, 512)

    def score(self, model: Any) -> Scores:
        found = self.task.outputs(model)
        divergence = fidelity.divergence(found, self.exact)
        return {self.measure: self.task.perplexity(found), "divergence": divergence}
