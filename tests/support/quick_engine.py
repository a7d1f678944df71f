"""Keeps the engine's contract and compresses nothing. It imports little, so that it starts in milliseconds.

`script.json` in the model's folder says what to do:
    seconds   how long to work           hold      work until the folder has a file `release`
    size      bytes of weights           progress  save a layer where the job's progress goes
    say       a line to log and notice   child     start a child process
    kl        the quality to claim       report    the text of report.html
    manifest  fields that replace the manifest's
    faults    one for each run in turn: an error code, `crash`, `fill_disk` or `cut_file`
Each run adds a line about itself to `runs.jsonl` there.
"""

import errno
import hashlib
import json
import os
import sys
import time
from pathlib import Path


def emit(kind, **fields):
    print(json.dumps({"kind": kind, **fields}), flush=True)


def record_run(model, request, resumed):
    run = {"pid": os.getpid(), "worker": os.getppid(), "cpus": sorted(os.sched_getaffinity(0)), "resumed": resumed}
    run |= {"variables": sorted(os.environ), "request": request}
    with (model / "runs.jsonl").open("a") as runs:
        runs.write(json.dumps(run) + "\n")
    return len((model / "runs.jsonl").read_text().splitlines())


def save_progress(url):
    """Whether an earlier run had."""
    import site

    site.main()
    from vlmfarm_core.errors import VlmfarmError
    from vlmfarm_storage.objects import open_store

    try:
        store = open_store(url)
        resumed = store.exists("layer-0")
        store.put_bytes("layer-0", b"weights")
    except VlmfarmError as error:
        fail(error.code, error.message)
    return resumed


def fail(code, message):
    emit("failure", code=code, message=message)
    sys.exit(1)


def fill_disk(folder):
    try:
        with (folder / "ballast").open("wb", buffering=0) as file:
            for _ in range(64):
                file.write(bytes(2**20))
    except OSError as error:
        if error.errno == errno.ENOSPC:
            os.abort()  # as a native library might, without a word
    fail("internal", "The disk did not fill.")


def write_bundle(folder, model, size, kl=0.04, report=None, changes=()):
    (folder / "paged").mkdir(parents=True)
    contents = {
        "openvino_language_model.bin": os.urandom(min(size, 2**20)) * max(1, size >> 20),
        "paged/é #1.xml": b"<net/>",
    }
    if report:
        contents["report.html"] = report.encode()
    for path, content in contents.items():
        (folder / path).write_bytes(content)
    manifest = {
        "source": {"model": str(model), "revision": "0", "family": "quick", "weights_size": size * 4},
        "recipe": {},
        "calibration": None,
        "quality": {"kl": kl, "kl_error": 0.01, "top1": 0.9, "samples": 8, "tokens": 80},
        "layers": [],
        "checks": [],
        "timings": {"fetch": 0.25, "compress": 1.5},
        "versions": {},
        "cpu": "any",
        "files": [
            {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for path, content in contents.items()
        ],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest | dict(changes)))


def main(request):
    model, bundle = Path(request["spec"]["model"]), Path(request["out_dir"])
    script = json.loads((model / "script.json").read_text())
    emit("resolved", fingerprint=hashlib.sha256(json.dumps(request["spec"]).encode()).hexdigest())
    if script.get("child") and os.fork() == 0:
        time.sleep(3600)
    number = record_run(model, request, script.get("progress") and save_progress(request["progress_url"]))
    emit("progress", stage="fetch", progress=0.1)
    emit("progress", stage="compress", progress=0.5, message="Layer 1 of 2")
    if line := script.get("say"):
        print(line, file=sys.stderr, flush=True)
        emit("notice", message=line)
    time.sleep(script.get("seconds", 0))
    while script.get("hold") and not (model / "release").exists():
        time.sleep(0.02)

    fault = dict(enumerate(script.get("faults", []), 1)).get(number)
    if fault == "crash":
        raise RuntimeError("a bug")
    if fault == "fill_disk":
        fill_disk(Path(request["scratch_dir"]))
    if fault not in (None, "cut_file"):
        fail(fault, script.get("say", "As scripted."))
    size, kl = script.get("size", 1000), script.get("kl", 0.04)
    write_bundle(bundle, model, size, kl, script.get("report"), script.get("manifest", {}))
    if fault == "cut_file":
        os.truncate(bundle / "openvino_language_model.bin", 1)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
