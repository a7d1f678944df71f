"""Checks that a bundle's files are all there, and that its processor and tokenizers do what the source's do."""

from pathlib import Path

import torch

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.manifest import Check
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family, Inputs
from vlmfarm_engine.page import PAGED_FILES
from vlmfarm_engine.runtime.genai_runner import tokenize_in_genai
from vlmfarm_engine.runtime.graph_model import answer_text
from vlmfarm_engine.runtime.graphs import TOKENIZER_GRAPHS, model_graphs, require_written
from vlmfarm_engine.runtime.paged_loader import PAGED_GRAPH
from vlmfarm_engine.runtime.serving import ServingError
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.verify.findings import conclude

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


def check_processor(bundle: Path, source: Family, sample: Sample) -> Check:
    expected = source.encode(sample)
    try:
        family = open_family(bundle)
        actual = family.encode(sample)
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
    own_tokens = [source.tokenizer.encode(phrase, add_special_tokens=False) for phrase in _PHRASES]
    try:
        results = tokenize_in_genai(bundle, _PHRASES, own_tokens)
    except ServingError as error:
        return conclude("tokenizers", [f"{encoder} or {decoder} does not run: {error}"], "")
    problems = []
    for phrase, tokens, their_tokens, their_text in zip(_PHRASES, own_tokens, *results, strict=True):
        text = answer_text(source, tokens)
        # SentencePiece conversions may differ in the space before the first word, which does no harm.
        if answer_text(source, their_tokens) != text or abs(len(their_tokens) - len(tokens)) > 1:
            problems.append(f"{encoder} splits {phrase!r} unlike the source's tokenizer")
        if their_text.strip() != text:
            problems.append(f"{decoder} does not give back {phrase!r}")
    return conclude("tokenizers", problems, "OpenVINO's tokenizer and detokenizer agree with the source's.")
