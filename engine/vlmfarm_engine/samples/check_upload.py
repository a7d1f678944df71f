"""`python -m vlmfarm_engine.samples.check_upload NAME_AS_JSON ARCHIVE SCRATCH`

Reads an upload as a default job would, and prints its id and rows, or the error, as JSON. The API runs it in a process
of its own, which it can stop.
"""

import json
import os
import sys
from collections import deque
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES
from vlmfarm_engine.samples.sets import read_source
from vlmfarm_engine.samples.spread import SMALL_SET
from vlmfarm_engine.system.cache import Cache
from vlmfarm_storage.objects.folder import disk_errors
from vlmfarm_storage.sources.archive import unpack_archive, upload_id
from vlmfarm_storage.sources.folder import FolderSource


def check_upload(name: str, archive: Path, scratch: Path) -> dict[str, object]:
    try:
        upload = upload_id(archive)
        with disk_errors(scratch.parent), Cache(scratch / "cache", MAX_ARCHIVE_BYTES) as cache:
            unpack_archive(archive, files := scratch / "files")
            read = read_source(name, FolderSource(files), None, [], SMALL_SET, cache, scratch, [])
            deque(read.samples, maxlen=0)
    except VlmfarmError as error:
        lacks_name = error.code == ErrorCode.INVALID_DATASET and name not in error.message
        return {"code": error.code, "message": f"{name}: {error}" if lacks_name else error.message}
    return {"id": upload, "rows": read.rows or 0}


if __name__ == "__main__":
    os.nice(10)
    print(json.dumps(check_upload(json.loads(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))))
