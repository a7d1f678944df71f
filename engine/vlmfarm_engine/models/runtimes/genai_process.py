"""What `genai_runner` calls in a child process. It loads nothing but what a user of GenAI would."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai

from vlmfarm_engine.models.runtimes.serving import GenAiRequest, Reply, Served, Speed, Tokenized

# Whatever the source's generation_config.json asks for, the float model judges plain greedy answers.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_new_tokens": 0,
    "repetition_penalty": 1.0,
    "logprobs": 1,  # GenAI then fails on logits that are not finite. Otherwise it would say token 0.
}


class _Recorder(genai.StreamerBase):  # type: ignore[misc]
    """GenAI's results hold only text. A streamer sees the tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[int] = []

    def write(self, token: int | list[int]) -> Any:
        self.tokens += token if isinstance(token, list) else [token]
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def _reply(
    pipeline: Any, question: str, pictures: list[Any], max_tokens: int, end_tokens: frozenset[int]
) -> tuple[Reply, float]:
    """Also gives the seconds to the first token."""
    config = pipeline.get_generation_config()
    config.update_generation_config(max_new_tokens=max_tokens, **_GREEDY)
    recorder = _Recorder()
    result = pipeline.generate(question, images=pictures, generation_config=config, streamer=recorder)
    tokens = Reply.of(recorder.tokens, end_tokens).tokens
    if len(recorder.tokens) > len(tokens) + 1:
        raise RuntimeError(f"It does not stop at the end token {recorder.tokens[len(tokens)]}.")
    return Reply(tokens, len(tokens) < max_tokens), result.perf_metrics.get_ttft().mean / 1000


@contextmanager
def _ending_on_failure() -> Iterator[None]:
    """The parent reports the end of the log, which should be GenAI's message and no traceback."""
    try:
        yield
    except RuntimeError as error:
        sys.exit(str(error))


@_ending_on_failure()
def generate_replies(
    bundle: Path, properties: dict[str, str], requests: list[GenAiRequest], timed: int, end_tokens: frozenset[int]
) -> Served:
    pipeline = genai.VLMPipeline(str(bundle), "CPU", **properties)
    replies, first_token_seconds, decoding_seconds = [], [], 0.0
    for question, pictures, max_tokens in requests:
        tensors = [ov.Tensor(pixels[None], shared_memory=True) for pixels in pictures]
        start = time.perf_counter()
        reply, wait = _reply(pipeline, question, tensors, max_tokens, end_tokens)
        decoding_seconds += time.perf_counter() - start - wait
        replies.append(reply)
        first_token_seconds.append(wait)
    decoded = sum(len(reply.tokens) + reply.ended - 1 for reply in replies)
    speed = decoded / decoding_seconds if decoded and decoding_seconds > 0 else None
    return Served(replies, Speed(first_token_seconds[timed], speed, _peak_memory()))


def _peak_memory() -> int:
    """Of this process alone: `getrusage` would count its parent's size at the fork."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


@_ending_on_failure()
def tokenize(bundle: Path, texts: list[str], tokens: list[list[int]], chats: list[list[dict[str, str]]]) -> Tokenized:
    tokenizer = genai.Tokenizer(str(bundle))
    encodings = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    templates = {}
    if chats:
        file = (bundle / "chat_template.jinja").read_text(encoding="utf-8")
        templates = {"openvino_tokenizer.xml, in GenAI": "", "chat_template.jinja, as Model Server reads it": file}
    return Tokenized(
        tokens=[encoding.input_ids.data[0].tolist() for encoding in encodings],
        texts=[tokenizer.decode(own) for own in tokens],
        chats={
            reader: [tokenizer.apply_chat_template(chat, True, template) for chat in chats]
            for reader, template in templates.items()
        },
    )
