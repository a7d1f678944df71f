"""A YAML file of jobs, all checked before the first is sent."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, ValidationError

from vlmfarm.client.local_paths import resolve_local_paths
from vlmfarm.options import build_spec, explain, merge, nest
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import JobSpec, Strict


class _Batch(Strict):
    defaults: dict[str, Any] = Field(default_factory=dict)
    jobs: list[dict[str, Any]] = Field(min_length=1)


class _Loader(yaml.SafeLoader):
    """YAML would keep the last of two equal keys, so a forgotten dash would silently drop a job."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in mapping.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return mapping


def read_batch(file: Path, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """A body for each job. `flags` win over a job's own fields, which win over the file's defaults."""
    batch = _parse(file)
    typed = resolve_local_paths(nest(flags), Path.cwd(), str)
    bodies = []
    for number, job in enumerate(batch.jobs, 1):
        try:
            body = merge(merge(nest(batch.defaults), nest(job)), typed)
            build_spec(JobSpec, body)
            bodies.append(resolve_local_paths(body, file.absolute().parent, str))
        except VlmfarmError as error:
            raise VlmfarmError(error.code, f"{file}, job {number}: {error}") from None
    return bodies


def _parse(file: Path) -> _Batch:
    try:
        with file.open("rb") as stream:
            content = yaml.load(stream, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"{file} is not valid YAML: {error}") from None
    if not (isinstance(content, dict) and content.keys() & _Batch.model_fields):
        content = {"jobs": content if isinstance(content, list) else [content] if content else []}
    try:
        return _Batch.model_validate(content)
    except ValidationError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"{file}: {explain(error)}") from None
