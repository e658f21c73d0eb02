"""Scores how well texts fit a request, with an embedding model or a cross-encoder on ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

MAX_TOKENS = 256
MAX_CHARS = MAX_TOKENS * 16  # more than those tokens cover; it bounds the tokenizer's work
BATCH = 16
THRESHOLD = 0.5


class Encoder:
    def __init__(self, model: Path, tokenizer: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # more threads spin, and cost more CPU
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        self._inputs = {given.name for given in self._session.get_inputs()}
        output = self._session.get_outputs()[0]
        self._output = output.name
        self._is_cross_encoder = output.name == "logits" or (len(output.shape) == 2 and output.shape[1] in (1, 2))
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)

    def scores(self, request: str, texts: list[str]) -> tuple[list[float], int]:
        """A score for each text, and the number of characters that the model did not read."""
        whole = [request, *texts]
        request, *texts = (text[:MAX_CHARS].encode(errors="replace").decode() for text in whole)
        if self._is_cross_encoder:
            encodings = [self._tokenizer.encode(request, text) for text in texts]
            logits = self._run(encodings)
            margins = logits[:, -1] - (logits[:, 0] if logits.shape[1] > 1 else 0)
            scores = 1 / (1 + np.exp(-margins.clip(-30, 30)))
            cut = sum(
                _unread(one, whole[0], 0) + _unread(one, text, 1)
                for one, text in zip(encodings, whole[1:], strict=True)
            )
        else:
            encodings = [self._tokenizer.encode(text) for text in (request, *texts)]
            vectors = self._run(encodings)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
            scores = vectors[1:] @ vectors[0]
            cut = sum(_unread(one, text, 0) for one, text in zip(encodings, whole, strict=True))
        if not np.isfinite(scores).all():
            raise ValueError("the model gave a score that is not a number")
        return scores.tolist(), cut

    def verdict(self, score: float) -> tuple[str, str]:
        measure = "The model's relevance score" if self._is_cross_encoder else "Its similarity to the request"
        return "yes" if score >= THRESHOLD else "no", f"{measure} is {score:.2f}, and {THRESHOLD} or more passes."

    def _run(self, encodings: list[Any]) -> Any:
        """One row for each encoding. Texts of like length share a batch, since padding costs as much as text."""
        ids = [encoding.ids for encoding in encodings]
        batches: list[list[int]] = []
        for index in sorted(range(len(ids)), key=lambda index: len(ids[index])):
            if not batches or len(batches[-1]) == BATCH or len(ids[index]) > len(ids[batches[-1][0]]) * 1.1 + 4:
                batches.append([])
            batches[-1].append(index)
        rows: dict[int, Any] = {}
        for batch in batches:
            tokens, types, mask = np.zeros((3, len(batch), len(ids[batch[-1]])), np.int64)
            for row, index in enumerate(batch):
                length = len(ids[index])
                tokens[row, :length], types[row, :length], mask[row, :length] = ids[index], encodings[index].type_ids, 1
            feed = {"input_ids": tokens, "token_type_ids": types, "attention_mask": mask}
            [output] = self._session.run([self._output], {name: feed[name] for name in self._inputs})
            if output.ndim == 3:
                output = (output * mask[..., None]).sum(1) / mask.sum(1, keepdims=True).clip(1)
            rows.update(zip(batch, output, strict=True))
        return np.stack([rows[index] for index in range(len(ids))])


def _unread(encoding: Any, text: str, sequence: int) -> int:
    if len(encoding.ids) < MAX_TOKENS and len(text) <= MAX_CHARS:
        return 0
    ends = (end for (_, end), part in zip(encoding.offsets, encoding.sequence_ids, strict=True) if part == sequence)
    return max(len(text.rstrip()) - max(ends, default=0), 0)
