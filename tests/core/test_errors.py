import errno
import os

import pytest

from vlmfarm_core.errors import is_disk_full


def test_a_real_full_disk_is_known():
    with pytest.raises(OSError, match="No space") as caught, open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        full.write(b"x")
    assert is_disk_full(caught.value)
    assert is_disk_full(RuntimeError(f"Error while serializing: {caught.value.strerror} (os error 28)"))


def test_a_file_named_like_a_full_disk_is_not_one():
    assert not is_disk_full(OSError(errno.EACCES, os.strerror(errno.EACCES), os.strerror(errno.ENOSPC)))
