"""The process that `genai_runner` starts. It loads nothing but what a user of GenAI would."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from vlmfarm_core.parent import end_with_parent
from vlmfarm_engine.runtime.serving import Reply, Served, Speed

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
    pipeline: Any, question: str, pictures: list[Any], max_tokens: int, end_tokens: list[int]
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


def _serve(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    pipeline = genai.VLMPipeline(request["bundle"], "CPU", **request["properties"])
    replies, first_token_seconds, decoding_seconds = [], [], 0.0
    for index, (question, max_tokens) in enumerate(zip(request["questions"], request["limits"], strict=True)):
        pictures = [ov.Tensor(pixels[None]) for pixels in np.load(folder / f"{index}.npz").values()]
        start = time.perf_counter()
        reply, wait = _reply(pipeline, question, pictures, max_tokens, request["end_tokens"])
        decoding_seconds += time.perf_counter() - start - wait
        replies.append(reply)
        first_token_seconds.append(wait)
    decoded = sum(len(reply.tokens) + reply.ended - 1 for reply in replies)
    speed = decoded / decoding_seconds if decoded and decoding_seconds > 0 else None
    return dataclasses.asdict(Served(replies, Speed(first_token_seconds[request["timed"]], speed, _peak_memory())))


def _peak_memory() -> int:
    """Of this process alone: `getrusage` would count its parent's size at the fork."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def _tokenize(request: dict[str, Any]) -> dict[str, Any]:
    tokenizer = genai.Tokenizer(request["bundle"])
    encodings = [tokenizer.encode(text, add_special_tokens=False) for text in request["texts"]]
    templates = {}
    if request["chats"]:
        file = Path(request["bundle"], "chat_template.jinja").read_text(encoding="utf-8")
        templates = {"openvino_tokenizer.xml, in GenAI": "", "chat_template.jinja, as Model Server reads it": file}
    return {
        "chats": {
            reader: [tokenizer.apply_chat_template(chat, True, template) for chat in request["chats"]]
            for reader, template in templates.items()
        },
        "tokens": [encoding.input_ids.data[0].tolist() for encoding in encodings],
        "texts": [tokenizer.decode(tokens) for tokens in request["tokens"]],
    }


def _main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    result = _tokenize(request) if request["task"] == "tokenize" else _serve(request, folder)
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    end_with_parent()
    try:
        _main(Path(sys.argv[1]))
    except RuntimeError as error:
        sys.exit(str(error))
