"""From a new process to a ready service, with an empty kernel cache and then with a full one."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import moeserve


def measure(paths: list[Path], cold: bool, **settings: Any) -> Iterator[dict[str, Any]]:
    """`paths` are the experts' files; `settings` go to `moeserve.serve`."""
    from moeserve.bench.loading import evict, read_plainly  # kept out of the timed process

    def prepared() -> float:
        evict(paths if cold else [])
        return time.monotonic()

    start, parts = prepared(), max(2, settings["shards"])
    with ThreadPoolExecutor(parts) as pool:
        list(pool.map(lambda part: read_plainly(paths, part, parts), range(parts)))
    plain = time.monotonic() - start
    with TemporaryDirectory(prefix="moeserve-kernels-") as cache:
        for state in ("empty", "full"):
            command = [sys.executable, "-P", "-m", __name__, json.dumps(settings)]
            start = prepared()
            environment = os.environ | {"TRITON_CACHE_DIR": cache}
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
            if done.returncode:
                raise moeserve.Unavailable("the service did not start; its own message is above")
            moments = json.loads(done.stdout.splitlines()[-1])
            at = {stage: round(moment - start, 1) for stage, moment in moments.items()}
            yield {
                "kernel_cache": state,
                "ready_seconds": at.pop("ready"),
                "plain_seconds": round(plain, 1),
                "began_at": at,
            }


def main() -> None:
    began: dict[str, float] = {}

    def note(status: dict[str, Any]) -> None:
        began.setdefault("shards", time.monotonic())
        for shard in status["shards"]:
            if shard["progress"]:
                began.setdefault(shard["progress"][0], time.monotonic())

    serve = moeserve.serve  # imports torch and Ray
    began["ray"] = time.monotonic()
    with serve(**json.loads(sys.argv[1]), port=0, progress=note):
        print(json.dumps(began | {"ready": time.monotonic()}))


if __name__ == "__main__":
    main()
