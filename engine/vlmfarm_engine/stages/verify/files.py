"""Checks that a bundle's files are all there, and that its processor and tokenizers do what the source's do."""

from pathlib import Path

import torch
from jinja2 import TemplateError

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.manifest import Check
from vlmfarm_engine.models.chat_template import Chat, as_parts, render
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.graphs.files import TOKENIZER_GRAPHS, model_graphs, require_written
from vlmfarm_engine.models.runtimes.genai_runner import tokenize_in_genai
from vlmfarm_engine.models.runtimes.paged_loader import PAGED_GRAPH
from vlmfarm_engine.models.runtimes.serving import ServingError
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.paged_attention import PAGED_FILES
from vlmfarm_engine.stages.verify.findings import check_result

_CONFIGS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("generation_config.json", "processor_config.json", "tokenizer.json", "chat_template.*")
_PHRASES = ("What is written on the sign?", "The total is 1,234.56 on line 7.", "Größe, café, 你好")
_TEMPLATE = "chat_template.jinja"
_TURNS = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), _PHRASES, strict=True)]
_CHATS: list[Chat] = [_TURNS[:1], _TURNS]


def check_files(bundle: Path, float_export: Path) -> Check:
    """A file that is cut short is the disk's fault and not the model's, so that raises an error."""
    graphs = [*(graph.name for graph in model_graphs(float_export)), *TOKENIZER_GRAPHS]
    exported = [path.name for pattern in _PROCESSOR_FILES for path in sorted(float_export.glob(pattern))]
    needed = [*graphs, *(name.replace(".xml", ".bin") for name in graphs), *PAGED_FILES, *_CONFIGS, *exported]
    missing = [f"{name} is missing" for name in needed if not (bundle / name).is_file()]
    if not missing:
        for name in (*graphs, PAGED_GRAPH):
            require_written(bundle / name)
    return check_result("files", missing, f"All {len(needed)} files are there, and no graph is cut short.")


def check_processor(bundle: Path, source: Family, sample: Sample) -> Check:
    expected = source.prompter.encode(sample)
    try:
        family = open_family(bundle)
        actual = family.prompter.encode(sample)
        stops_alike = set(family.configs.generation_end_tokens) == source.prompter.end_tokens
        problems = [] if stops_alike else ["generation_config.json has other end tokens than the source"]
    except VlmfarmError as error:
        return check_result(
            "processor", [f"preprocessor_config.json or another processor file is unusable: {error}"], ""
        )
    if not _same(actual, expected, "pixel_values") or family.prompter.max_pixels != source.prompter.max_pixels:
        problems.append("preprocessor_config.json or processor_config.json gives other pixels than the source's")
    if not _same(actual, expected, "input_ids"):
        problems.append("tokenizer.json or the chat template gives other tokens than the source's")
    return check_result("processor", problems, "It gives the same tokens and pixels as the source's.")


def _same(actual: Inputs, expected: Inputs, key: str) -> bool:
    try:
        torch.testing.assert_close(actual.get(key), expected.get(key))
    except AssertionError, TypeError:
        return False
    return True


def check_tokenizers(bundle: Path, source: Family) -> Check:
    encoder, decoder = TOKENIZER_GRAPHS
    own_tokens = [source.prompter.tokenizer.encode(phrase, add_special_tokens=False) for phrase in _PHRASES]
    chats = _CHATS if source.served_by_genai and (bundle / _TEMPLATE).is_file() else []
    try:
        results = tokenize_in_genai(bundle, _PHRASES, own_tokens, chats)
    except ServingError as error:
        return check_result("tokenizers", [f"{encoder}, {decoder} or the chat template does not run: {error}"], "")
    problems = _template_problems(bundle, source, results.chats)
    for phrase, tokens, their_tokens, their_text in zip(
        _PHRASES, own_tokens, results.tokens, results.texts, strict=True
    ):
        text, read_back = (source.prompter.tokenizer.decode(own).strip() for own in (tokens, their_tokens))
        # SentencePiece conversions may differ in the space before the first word, which does no harm.
        if read_back != text or abs(len(their_tokens) - len(tokens)) > 1:
            problems.append(f"{encoder} splits {phrase!r} unlike the source's tokenizer")
        if their_text.strip() != text:
            problems.append(f"{decoder} does not give back {phrase!r}")
    return check_result("tokenizers", problems, "OpenVINO's tokenizers and the chat template agree with the source's.")


def _template_problems(bundle: Path, source: Family, by_genai: dict[str, list[str]]) -> list[str]:
    """Every reader must come to the source's tokens with no special token added, unless the servers add one."""
    if not (bundle / _TEMPLATE).is_file():
        return []
    template, tokenizer = (bundle / _TEMPLATE).read_text(encoding="utf-8"), source.prompter.tokenizer
    with_lists = [[turn | {"content": as_parts(turn["content"])} for turn in chat] for chat in _CHATS]
    try:
        readings = {
            f"{_TEMPLATE} in Jinja, given {form}": [render(tokenizer, template, chat) for chat in chats]
            for form, chats in (("lists", with_lists), ("strings", _CHATS))
        }
    except (TemplateError, TypeError) as error:
        return [f"{_TEMPLATE} does not render: {error}"]
    expected = source.prompter.encode(Sample(_PHRASES[:1]))["input_ids"][0].tolist()
    in_pieces = source.prompter.tokenizes_in_pieces
    words = next(iter(readings.values()))[-1].split()
    return [
        f"{reader}, makes another prompt than the source's: {texts[-1][-200:]!r}"
        for reader, texts in (readings | by_genai).items()
        if texts[-1].split() != words or tokenizer.encode(texts[0], add_special_tokens=in_pieces) != expected
    ]
