"""First-token time and tokens a second of several bundles in a stock runtime, with its default settings.

    python benchmarks/serving.py --runtime genai|optimum-intel --image FILE BUNDLE [BUNDLE ...]

The bundles take turns, so that a change in the machine's speed meets them all. Each figure is the median of the rounds.
"""

import argparse
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

from PIL import Image
from rich.console import Console
from rich.table import Table

from vlmfarm_core.telemetry import opt_out_of_telemetry

QUESTION = "Describe this image in detail."
TOKENS = 64
Answer = Callable[[int], object]
"""Writes exactly this many tokens."""


def load_in_genai(bundle: Path, picture: Image.Image) -> Answer:
    import numpy
    import openvino
    import openvino_genai

    pipeline = openvino_genai.VLMPipeline(bundle, "CPU", ATTENTION_BACKEND="PA")
    # A new picture each time, or GenAI's prefix cache would leave nothing to prefill.
    pictures = (openvino.Tensor(numpy.roll(picture, shift, axis=1)[None]) for shift in count(step=7))
    return lambda tokens: pipeline.generate(QUESTION, images=[next(pictures)], max_new_tokens=tokens, ignore_eos=True)


def load_in_optimum_intel(bundle: Path, picture: Image.Image) -> Answer:
    from optimum.intel import OVModelForVisualCausalLM
    from transformers import AutoProcessor

    model, processor = OVModelForVisualCausalLM.from_pretrained(bundle), AutoProcessor.from_pretrained(bundle)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    return lambda tokens: model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)


RUNTIMES = {"genai": load_in_genai, "optimum-intel": load_in_optimum_intel}


def seconds(answer: Answer, tokens: int) -> float:
    start = time.perf_counter()
    answer(tokens)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--runtime", choices=RUNTIMES, required=True)
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    opt_out_of_telemetry()
    picture = Image.open(options.image).convert("RGB")
    answers = [RUNTIMES[options.runtime](bundle, picture) for bundle in options.bundles]
    for answer in answers:
        answer(2)
    rounds = [[(seconds(answer, 1), seconds(answer, 1 + TOKENS)) for answer in answers] for _ in range(options.rounds)]
    table = Table("bundle", "first token, ms", "tokens a second", title=options.runtime)
    for bundle, times in zip(options.bundles, zip(*rounds, strict=True), strict=True):
        first, whole = map(median, zip(*times, strict=True))
        table.add_row(str(bundle), f"{1000 * first:.0f}", f"{TOKENS / (whole - first):.1f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
