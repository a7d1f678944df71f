"""A model pinned to its content, fetched in two steps: the small files, then the weights."""

import codecs
import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import PinnedSource
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.models.families import find_spec
from vlmfarm_engine.models.families.base.spec import LINKED_CONFIG, PIXEL_LIMIT, FamilySpec
from vlmfarm_engine.stages.fetch.headers import Headers, read_headers
from vlmfarm_engine.stages.fetch.integrity import check_config, check_weights
from vlmfarm_engine.stages.fetch.linked import read_linked_config
from vlmfarm_engine.stages.fetch.overrides import Origins, with_adapters_files, with_processor, with_tokenizer
from vlmfarm_engine.stages.fetch.trainer import complete_checkpoint
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_engine.system.pinned_files import PinnedFiles
from vlmfarm_engine.system.versions import code_version
from vlmfarm_storage.sources import FileSource, open_source
from vlmfarm_storage.sources.fine_tunes import ADAPTER_CONFIG, adapter_weights, open_model
from vlmfarm_storage.sources.model_files import model_files, read_json

_THREADS = 4


@dataclass(frozen=True)
class ResolvedAdapter:
    pinned: PinnedSource
    base: PinnedSource
    config: dict[str, Any]
    source: FileSource
    weights: str
    """The file's path in `source`."""


@dataclass(frozen=True)
class ResolvedModel:
    revision: str
    """The hub commit, or a digest of the files of a folder or S3 prefix."""
    digest: str
    """Of every file that is used, whichever source it is from, and of the job's `max_pixels`."""
    weights_size: int
    is_export: bool
    adapter: ResolvedAdapter | None
    _configs: Origins
    _weights: Origins
    _linked: dict[str, Any] | None
    _max_pixels: int | None
    _spec: FamilySpec | None
    _files: PinnedFiles
    _cache: Cache

    def configs(self) -> Path:
        """A folder with everything but the weights."""
        return self._configs_folder

    @cached_property
    def _configs_folder(self) -> Path:
        def collect(folder: Path) -> None:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(partial(self._copy_config, folder), self._configs))
            if self._linked is not None:
                (folder / LINKED_CONFIG).write_text(json.dumps(self._linked))
            (folder / PIXEL_LIMIT).write_text(json.dumps(self._max_pixels))
            if self._spec:
                self._spec.fix_files(folder)

        version = code_version(__name__, *([self._spec.fix_files.__module__] if self._spec else []))
        return self._cache.entry("configs", content_key(version, self.digest), collect)

    def headers(self) -> Headers | None:
        return read_headers(self._weights)

    def adapter_file(self, adapter: ResolvedAdapter) -> Path:
        check_weights(adapter.source, adapter.weights, file := self._files.copy(adapter.source, adapter.weights))
        return file

    def checkpoint(self, on_progress: Callable[[float], None] = lambda _: None) -> Path:
        """A folder with the small files, and links to copies of the weights. An adapter is not merged yet.

        `on_progress` hears the share that has arrived.
        """
        configs = self.configs()
        weights, done = {}, 0

        def report(arrived: int) -> None:
            on_progress(min(1.0, (done + arrived) / max(1, self.weights_size)))

        for path, source in self._weights.items():
            file = self._files.copy(source, path, report)
            check_weights(source, path, file)
            weights[path] = str(file)
            done += source.file(path).size
            report(0)

        def assemble(folder: Path) -> None:
            shutil.copytree(configs, folder, dirs_exist_ok=True)
            for path, target in weights.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).symlink_to(target)

        return self._cache.entry("checkpoints", content_key(str(configs), weights), assemble)

    def _copy_config(self, folder: Path, path: str) -> None:
        source = self._configs[path]
        file = self._files.copy(source, path)
        check_config(source, path, file)
        (folder / path).parent.mkdir(exist_ok=True)
        # Windows editors add a byte-order mark, which transformers cannot read.
        (folder / path).write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))


def resolve_model(request: EngineRequest, cache: Cache) -> ResolvedModel:
    """Downloads nothing but configs and the index of a sharded checkpoint."""
    spec, roots = request.spec, request.source_roots
    pinned = PinnedFiles(cache)
    sources = open_model(spec, roots, request.uploads_url, pinned.read)
    base = sources.base
    files = model_files(base, partial(pinned.read, base))
    origins: Origins = dict.fromkeys(files.configs + files.weights, base)
    revision = base.commit or _digest(origins, pinned)
    family = find_spec(read_json(base, "config.json", partial(pinned.read, base)))

    def other(name: str) -> FileSource:
        return sources.named if name == spec.model else open_source(name, roots, None, request.uploads_url)

    adapter, adapter_digest = None, None
    if source := sources.adapter:
        if files.is_export:
            raise VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, "An adapter cannot be merged into an OpenVINO export.")
        weights_file = adapter_weights(source)
        adapter_digest = _digest(dict.fromkeys((ADAPTER_CONFIG, weights_file), source), pinned)
        adapter = ResolvedAdapter(
            pinned=PinnedSource(name=spec.adapter or spec.model, revision=source.commit or adapter_digest),
            base=PinnedSource(name=sources.base_name, revision=revision),
            config=read_json(source, ADAPTER_CONFIG, partial(pinned.read, source)),
            source=source,
            weights=weights_file,
        )
        origins = with_adapters_files(origins, source, pinned.read)
    if spec.processor:
        origins = with_processor(origins, other(spec.processor), pinned.read)
    if spec.tokenizer:
        origins = with_tokenizer(origins, other(spec.tokenizer))
    if family:
        origins = complete_checkpoint(origins, base, family.has_processor_files, roots, pinned.read)
    weights = {path: origins[path] for path in files.weights if path in origins}
    linked = read_linked_config(base, roots, pinned)
    merging = code_version(f"{__package__}.merged") if adapter else None  # It decides the weights, as their files do.
    return ResolvedModel(
        revision=adapter.pinned.revision if adapter and sources.named is not base else revision,
        digest=content_key(
            _digest(origins, pinned), linked, spec.max_pixels, adapter_digest and [adapter_digest, merging]
        ),
        weights_size=sum(base.file(path).size for path in weights),
        is_export=files.is_export,
        adapter=adapter,
        _configs={path: origin for path, origin in origins.items() if path not in weights},
        _weights=weights,
        _linked=linked,
        _max_pixels=spec.max_pixels,
        _spec=family,
        _files=pinned,
        _cache=cache,
    )


def _digest(origins: Origins, files: PinnedFiles) -> str:
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(lambda path: files.digest(origins[path], path), origins)
        return content_key(dict(zip(origins, digests, strict=True)))
