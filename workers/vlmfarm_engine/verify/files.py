"""Checks that a bundle's files are all there, and that its processor and tokenizers do what the source's do."""

from pathlib import Path

import openvino_genai as genai
import torch

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.manifest import Check
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family, Inputs
from vlmfarm_engine.page import PAGED_FILES
from vlmfarm_engine.runtime.graph_model import answer_text
from vlmfarm_engine.runtime.graphs import TOKENIZER_GRAPHS, model_graphs, require_written
from vlmfarm_engine.runtime.paged_loader import PAGED_GRAPH
from vlmfarm_engine.runtime.serving import last_words
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.verify.verdict import conclude

_CONFIGS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("generation_config.json", "processor_config.json", "tokenizer.json", "chat_template.*")
_PHRASES = ("What is written on the sign?", "The total is 1,234.56 on line 7.", "Größe, café, 你好")


def check_files(bundle: Path, float_export: Path) -> Check:
    """A file that is cut short is the disk's fault and not the model's, so that raises an error."""
    graphs = [*(graph.name for graph in model_graphs(float_export)), *TOKENIZER_GRAPHS]
    exported = [path.name for pattern in _PROCESSOR_FILES for path in sorted(float_export.glob(pattern))]
    needed = [*graphs, *(name.replace(".xml", ".bin") for name in graphs), *PAGED_FILES, *_CONFIGS, *exported]
    missing = [f"{name} is missing" for name in needed if not (bundle / name).is_file()]
    if not missing:
        for name in (*graphs, PAGED_GRAPH):
            require_written(bundle / name)
    return conclude("files", missing, f"All {len(needed)} files are there, and no graph is cut short.")


def check_processor(bundle: Path, source: Family, sample: Sample, image_tokens: int) -> Check:
    expected = source.encode(sample, image_tokens)
    try:
        family = open_family(bundle)
        actual = family.encode(sample, image_tokens)
        problems = [] if family.end_tokens == source.end_tokens else ["generation_config.json has other end tokens"]
    except VlmfarmError as error:
        return conclude("processor", [f"preprocessor_config.json or another processor file is unusable: {error}"], "")
    if not _same(actual, expected, "pixel_values"):
        problems.append("preprocessor_config.json or processor_config.json gives other pixels than the source's")
    if not _same(actual, expected, "input_ids"):
        problems.append("tokenizer.json or the chat template gives other tokens than the source's")
    return conclude("processor", problems, "It gives the same tokens and pixels as the source's.")


def _same(actual: Inputs, expected: Inputs, key: str) -> bool:
    try:
        torch.testing.assert_close(actual.get(key), expected.get(key))
    except (AssertionError, TypeError):
        return False
    return True


def check_tokenizers(bundle: Path, source: Family) -> Check:
    encoder, decoder = TOKENIZER_GRAPHS
    problems = []
    try:
        tokenizer = genai.Tokenizer(bundle)
        for phrase in _PHRASES:
            tokens = source.tokenizer.encode(phrase, add_special_tokens=False)
            theirs = tokenizer.encode(phrase, add_special_tokens=False).input_ids.data[0].tolist()
            text = answer_text(source, tokens)
            # SentencePiece conversions may differ in the space before the first word, which does no harm.
            if answer_text(source, theirs) != text or abs(len(theirs) - len(tokens)) > 1:
                problems.append(f"{encoder} splits {phrase!r} unlike the source's tokenizer")
            if tokenizer.decode(tokens).strip() != text:
                problems.append(f"{decoder} does not give back {phrase!r}")
    except RuntimeError as error:
        problems.append(f"{encoder} or {decoder} does not run: {last_words(error)}")
    return conclude("tokenizers", problems, "OpenVINO's tokenizer and detokenizer agree with the source's.")
