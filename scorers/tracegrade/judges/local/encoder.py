"""Scores how well texts fit a request, with an embedding model or a cross-encoder on ONNX Runtime."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from tracegrade.text import encodable

MAX_TOKENS = 256
MAX_CHARS = MAX_TOKENS * 16  # more than those tokens cover; it bounds the tokenizer's work
BATCH = 16
SIMILARITY_CUT = 0.55  # chosen for all-MiniLM-L6-v2
CROSS_ENCODER_CUT = 0.5


class Encoder:
    """One loaded model with its tokenizer."""

    def __init__(self, model: Path, tokenizer: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # more threads spin, and cost more CPU
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        self._inputs = {given.name for given in self._session.get_inputs()}
        output = self._session.get_outputs()[0]
        self._output = output.name
        self._is_cross_encoder = len(output.shape) == 2 and (output.name == "logits" or output.shape[1] in (1, 2))
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()

    def scores(self, request: str, texts: list[str]) -> tuple[list[float], int]:
        """A score for each text, and about how many characters the model did not read."""
        if self._is_cross_encoder:
            encodings, cuts = zip(*(self._encode(request, text) for text in texts), strict=True)
            scores = {index: _probability(logits) for index, logits in self._run(encodings)}
        else:
            encodings, cuts = zip(*map(self._encode, (request, *texts)), strict=True)
            [(_, wanted)] = self._run(encodings[:1])
            scores = {index: _similarity(wanted, vectors) for index, vectors in self._run(encodings[1:])}
        if not np.isfinite(list(scores.values())).all():
            raise ValueError("the model gave a score that is not a number")
        return [scores[index] for index in range(len(texts))], sum(cuts)

    def verdict(self, score: float, threshold: float | None) -> tuple[str, str]:
        measure, cut = ("relevance", CROSS_ENCODER_CUT) if self._is_cross_encoder else ("similarity", SIMILARITY_CUT)
        cut = cut if threshold is None else threshold
        return "yes" if score >= cut else "no", f"Its {measure} to the request is {score:.3f}. It passes from {cut}."

    def _encode(self, *texts: str) -> tuple[Any, int]:
        heads = [encodable(text[:MAX_CHARS]) for text in texts]
        given = heads if len(heads) > 1 else heads[0]
        encoding = self._tokenizer.encode(given, padding=None, truncation=None)
        read = sum(map(len, heads))
        if (tokens := len(encoding)) > MAX_TOKENS:
            encoding = self._tokenizer.encode(given, padding=None, truncation=Truncation(MAX_TOKENS))
            read = read * MAX_TOKENS // tokens
        return encoding, sum(map(len, texts)) - read

    def _run(self, encodings: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each encoding's index and output. Texts of like length share a batch, as padding costs as much as text."""
        lengths = list(map(len, encodings))
        batches: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if not batches or len(batches[-1]) == BATCH or lengths[index] > lengths[batches[-1][0]] * 1.1 + 4:
                batches.append([])
            batches[-1].append(index)
        for batch in batches:
            tokens, types, mask = np.zeros((3, len(batch), lengths[batch[-1]]), np.int64)
            for row, index in enumerate(batch):
                used = row, slice(lengths[index])
                tokens[used], types[used], mask[used] = encodings[index].ids, encodings[index].type_ids, 1
            feed = {"input_ids": tokens, "token_type_ids": types, "attention_mask": mask}
            [outputs] = self._session.run([self._output], {name: feed[name] for name in self._inputs})
            for index, output in zip(batch, outputs, strict=True):
                yield index, output[: lengths[index]] if output.ndim == 2 else output


def _probability(logits: Any) -> float:
    margin = logits[-1] - (logits[0] if len(logits) > 1 else 0)
    return float(1 / (1 + np.exp(-np.clip(margin, -30, 30))))


def _similarity(request: Any, text: Any) -> float:
    """Half is the cosine of the two texts, and half how well each token of the request is matched in the text.

    The second half sees a passage that is on the topic but misses what was asked. A model that pools has no tokens.
    """
    if request.ndim == 1:
        return float(_unit(request) @ _unit(text))
    whole = _unit(request.mean(0)) @ _unit(text.mean(0))
    words = request[1:-1] if len(request) > 2 else request  # without the start and end marks
    # Not `@`, which would wake the spinning threads of BLAS.
    matches = np.einsum("wd,td->wt", _unit(words), _unit(text))
    return float(whole + matches.max(1).mean()) / 2


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)
