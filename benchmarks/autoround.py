"""AutoRound on a sample folder. It needs `pip install auto-round`, and writes rounded float weights, not a bundle."""

import argparse
from itertools import islice
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.sample_folders import model_inputs, read_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("samples", "output", "-m"):
        parser.add_argument(name, type=Path)
    for name in ("--group-size", "--num-samples"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_args()
    processor = AutoProcessor.from_pretrained(options.m)
    prompts = [model_inputs(processor, row) for row in islice(read_folder(options.samples), options.num_samples)]
    rounder = AutoRound(
        AutoModelForImageTextToText.from_pretrained(options.m),
        tokenizer=processor.tokenizer,
        processor=processor,
        scheme="W4A16",
        group_size=options.group_size,
        sym=False,
        dataset=prompts,
        nsamples=len(prompts),
        batch_size=1,  # The prompts differ in length.
        device_map="cpu",
    )
    model, _ = rounder.quantize()
    model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
