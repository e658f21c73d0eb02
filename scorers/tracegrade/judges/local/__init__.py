"""`local:` models: relevance from a small ONNX encoder, on this machine's CPU.

The request and its texts go through the model together. Other traces' texts never join a batch: a quantized model
scales by the whole batch, so a verdict would depend on the traffic around it.
"""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracegrade.errors import ConfigError, Skip
from tracegrade.judges.client import background
from tracegrade.judges.prompts.layout import Question
from tracegrade.judges.prompts.reply import Verdict
from tracegrade.judges.providers import ModelName, require_extra
from tracegrade.scoring.threads import queueing
from tracegrade.scoring.usage import ModelCall, record_call
from tracegrade.traces.text import named_answer, named_question, texts_in
from tracegrade.traces.values import maybe_json

if TYPE_CHECKING:
    from tracegrade.judges.local.encoder import Encoder

REQUEST = "request"  # the label of the block that the others are compared with
RESPONSE = "response"
FEWEST_WORDS = 4
_ENOUGH_CHARS = 2000
# In scripts that are written without spaces, about two characters make a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|\w[^\s\u0e00-\u0eff\u3040-\u9fff]*")
ONNX_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
RETRY_SECONDS = 30


def threshold_in(params: Mapping[str, Any]) -> float | None:
    threshold = params.get("threshold")
    is_valid = threshold is None or (type(threshold) in (int, float) and 0 <= threshold <= 1)
    if set(params) - {"threshold"} or not is_valid:
        raise ConfigError('A local: model takes one of inference_params, from 0 to 1, as in {"threshold": 0.4}.')
    return threshold


def check_ready(name: ModelName) -> None:
    require_extra(name, "onnxruntime", "tokenizers", "huggingface_hub")
    _folder(name)


async def ask(name: ModelName, threshold: float | None, question: Question) -> Verdict:
    model = background.shared(_Model, name)
    with queueing():
        await model.turn.acquire()
    started, ok = time.monotonic(), True
    try:
        return await asyncio.get_running_loop().run_in_executor(model.thread, model.judge, question, threshold)
    except BaseException as error:
        ok = isinstance(error, Skip)
        raise
    finally:
        model.turn.release()
        record_call(ModelCall(str(name), seconds=time.monotonic() - started, ok=ok))  # no tokens: they are free


def _is_too_short(answer: str) -> bool:
    """A bare "Paris." shares no words with its question, and would fail however right it is."""
    return len(_WORD.findall(_prose(answer, named_answer)[:_ENOUGH_CHARS])) < FEWEST_WORDS


def shown(question: Question) -> str:
    request, texts = _texts(question)
    return "\n\n".join((request, *texts))


def _texts(question: Question) -> tuple[str, list[str]]:
    request = next(_prose(text, named_question) for label, text in question.blocks if label == REQUEST)
    return request, [_prose(text, named_answer) for label, text in question.blocks if label != REQUEST]


def _prose(text: str, named: Callable[[Any], str | None]) -> str:
    """The words in a structured value. An encoder takes JSON's keys and brackets for part of the meaning."""
    if not text.startswith(("{", "[")) or not isinstance(value := maybe_json(text), dict | list):
        return text
    return named(value) or "\n".join(texts_in(value)) or text


class _Model:
    def __init__(self, name: ModelName) -> None:
        self._name = name
        self._encoder: Encoder | None = None
        self._failure, self._retry_at = "", 0.0
        self.thread = ThreadPoolExecutor(1, "tracegrade-local-judge")
        self.turn = asyncio.Semaphore(2)  # one on the thread, and the next at hand

    def judge(self, question: Question, threshold: float | None) -> Verdict:
        encoder = self._loaded()
        if any(label == RESPONSE and _is_too_short(text) for label, text in question.blocks):
            raise Skip(f"too short for a local: model, which needs {FEWEST_WORDS} words. Use a chat model", "too_short")
        scores, cut = encoder.scores(*_texts(question))
        verdicts = [encoder.verdict(score, threshold) for score in scores]
        return Verdict(verdicts, "", cut) if question.result.per_block else Verdict(*verdicts[0], cut)

    def _loaded(self) -> "Encoder":
        if self._encoder is None and time.monotonic() >= self._retry_at:
            check_ready(self._name)
            from tracegrade.judges.local.encoder import Encoder

            try:
                self._encoder = Encoder(*_files(self._name))
            except Exception as error:  # the hub, the runtime and the tokenizer each raise their own
                self._failure = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                self._retry_at = time.monotonic() + RETRY_SECONDS
        if self._encoder is None:
            raise ConfigError(
                f"Cannot load {self._name} ({self._failure}). It must be a Hugging Face model, or a folder, with "
                "tokenizer.json and an ONNX file, such as local:/Xenova/all-MiniLM-L6-v2."
            )
        return self._encoder


def _folder(name: ModelName) -> Path | None:
    """None for a hub name. `local:/models/x` is the folder `models/x` or `/models/x`, if either exists."""
    path = name.model
    folder = next((one for one in (Path(path).expanduser(), Path("/", path)) if one.is_dir()), None)
    if folder is None:
        if path.startswith(("/", ".", "~")) or path.count("/") > 1:
            raise ConfigError(f"{name} is neither a folder nor a hub name such as local:/Xenova/all-MiniLM-L6-v2.")
    elif not (folder / "tokenizer.json").is_file() or not any((folder / file).is_file() for file in ONNX_FILES):
        raise ConfigError(f"The folder of {name} must hold tokenizer.json and one of {', '.join(ONNX_FILES)}.")
    return folder


def _files(name: ModelName) -> tuple[Path, Path]:
    """The model and its tokenizer. Once they are on disk, the hub is not asked again."""
    if folder := _folder(name):
        return next(folder / file for file in ONNX_FILES if (folder / file).is_file()), folder / "tokenizer.json"
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    def fetched(*choices: str) -> Path:
        for file in choices:
            if isinstance(cached := try_to_load_from_cache(name.model, file), str):
                return Path(cached)
        offered = list_repo_files(name.model)
        for file in choices:
            if file in offered:
                return Path(hf_hub_download(name.model, file))
        raise FileNotFoundError(f"it has no {' or '.join(choices)}")

    return fetched(*ONNX_FILES), fetched("tokenizer.json")
