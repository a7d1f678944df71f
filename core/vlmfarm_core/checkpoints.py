"""How a checkpoint is uploaded: as parts that are named by their content, and then one list of its files."""

import hashlib
from typing import Annotated

from pydantic import Field

from vlmfarm_core.spec import Strict

PART_BYTES = 64 * 2**20
MAX_CHECKPOINT_BYTES = 50 * 2**30
"""The list of a larger one would not fit in a JSON body."""
LICENCE_PREFIXES = ("license", "licence", "notice", "copying", "use_policy")
"""Files whose names start like this, in any case, go with the weights."""
SHA256_PATTERN = r"^[0-9a-f]{64}$"


class CheckpointFile(Strict):
    path: str = Field(max_length=255, pattern=r"^(\w[\w.+-]*/)?\w[\w.+ -]*$")
    size: int = Field(ge=0)
    parts: list[Annotated[str, Field(pattern=SHA256_PATTERN)]] = Field(description="The SHA-256 of each, in order.")


class CheckpointListing(Strict):
    files: list[CheckpointFile] = Field(min_length=1)

    @property
    def parts(self) -> list[str]:
        return sorted({part for file in self.files for part in file.parts})

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def id(self) -> str:
        """It follows from the files' names and bytes."""
        files = sorted(file.model_dump_json() for file in self.files)
        return "md_" + hashlib.sha256("".join(files).encode()).hexdigest()[:32]
