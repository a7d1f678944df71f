"""Decides whose processor, tokenizer and chat template a model gets. A fine-tune's own files win."""

import re
from functools import partial

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.sources import FileSource
from vlmfarm_storage.sources.fine_tunes import Reader
from vlmfarm_storage.sources.model_files import read_json, small_files

Origins = dict[str, FileSource]
"""The source of each file, by its path."""

_PROCESSOR = re.compile(r"(processor|preprocessor|video_preprocessor)_config\.json")
_TEMPLATE = re.compile(r"chat_template\.(json|jinja)|additional_chat_templates/.*")
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|[^/]+\.(model|tiktoken)|vocab\.(json|txt)|merges\.txt"
    r"|(special_tokens_map|added_tokens)\.json|openvino_(de)?tokenizer\.(xml|bin)"
)
_PROMPTING = re.compile("|".join(group.pattern for group in (_PROCESSOR, _TEMPLATE, _TOKENIZER)))
_VOCABULARY = re.compile(r"tokenizer\.json|[^/]+\.(model|tiktoken)|vocab\.(json|txt)")


def with_adapters_files(origins: Origins, adapter: FileSource, read: Reader) -> Origins:
    """Whatever was saved with the adapter, over the base's."""
    own = {path: adapter for path in small_files(adapter) if _PROMPTING.fullmatch(path)}
    rest = {path: origin for path, origin in origins.items() if not _PROMPTING.fullmatch(path)}
    if "generation_config.json" in adapter.paths:
        rest["generation_config.json"] = adapter
    return rest | fill_missing(own, origins, read)


def with_processor(origins: Origins, source: FileSource, read: Reader) -> Origins:
    """Replaces the processor's files. Its tokenizer and chat template only stand in for missing ones."""
    _require(source, _PROCESSOR, "processor")
    return fill_missing(_replace(origins, source, _PROCESSOR), dict.fromkeys(small_files(source), source), read)


def fill_missing(origins: Origins, donor: Origins, read: Reader) -> Origins:
    def group(pattern: re.Pattern[str]) -> Origins:
        return {path: origin for path, origin in donor.items() if pattern.fullmatch(path)}

    taken: Origins = {}
    if not _has(origins, _PROCESSOR):
        taken |= group(_PROCESSOR)
    if not _has(origins, _VOCABULARY):
        taken |= group(_TOKENIZER)
    # A template file would win over one in tokenizer_config.json, which counts if the fine-tune has changed it.
    if not _has(origins, _TEMPLATE) and _inner_template(origins, read) in (None, _inner_template(donor, read)):
        taken |= group(_TEMPLATE)
    return taken | origins


def lacking(origins: Origins, needs_processor: bool, read: Reader) -> list[str]:
    has = {
        "processor": _has(origins, _PROCESSOR) or not needs_processor,
        "tokenizer": _has(origins, _VOCABULARY),
        "chat template": _has(origins, _TEMPLATE) or _inner_template(origins, read),
    }
    return [part for part, is_there in has.items() if not is_there]


def with_tokenizer(origins: Origins, source: FileSource) -> Origins:
    """A tokenizer's chat template seldom knows pictures, so the model's own stays."""
    _require(source, _TOKENIZER, "tokenizer")
    if not _has(origins, _TEMPLATE):
        origins = _replace(origins, source, _TEMPLATE)
    return _replace(origins, source, _TOKENIZER)


def _has(origins: Origins, group: re.Pattern[str]) -> bool:
    return any(map(group.fullmatch, origins))


def _inner_template(origins: Origins, read: Reader) -> object:
    if (source := origins.get("tokenizer_config.json")) is None:
        return None
    return read_json(source, "tokenizer_config.json", partial(read, source)).get("chat_template")


def _replace(origins: Origins, source: FileSource, group: re.Pattern[str]) -> Origins:
    """Files of one group belong together: one left over from the model would win over the new ones."""
    new = {path: source for path in small_files(source) if group.fullmatch(path)}
    return {path: origin for path, origin in origins.items() if not (new and group.fullmatch(path))} | new


def _require(source: FileSource, group: re.Pattern[str], what: str) -> None:
    if not any(map(group.fullmatch, small_files(source))):
        raise VlmfarmError(ErrorCode.INVALID_MODEL, f"{source.name} was named as the {what}, but has no {what} files.")
