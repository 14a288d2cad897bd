"""A directory of completed replicates. It is append-only, and each file is written atomically."""

import json
import os
import time
import zipfile
from pathlib import Path

import jax
import numpy as np

from jaxsmooth.runtime.atomic_files import write_atomically

FORMAT_VERSION = 1
MIN_SAVE_INTERVAL_SECONDS = 1.0


class Checkpoint:
    """The saved results of one study's jobs. Every process reads them, and process 0 writes."""

    def __init__(self, path: str | os.PathLike[str], fingerprint: str) -> None:
        self.directory = Path(path)
        self._is_writer = jax.process_index() == 0
        self._opened_at = self._saved_at = time.monotonic()
        self._saved_counts: dict[int, int] = {}
        if self.directory.is_file():
            raise ValueError(f"checkpoint={str(path)!r} is a file; expected a directory")
        manifest_bytes = json.dumps({"format": FORMAT_VERSION, "fingerprint": fingerprint}).encode()
        manifest_path = self.directory / "checkpoint.json"
        # Listed first: another process may write both files between the two checks.
        has_results = any(self.directory.glob("job-*.npz"))
        if has_results or manifest_path.exists():
            if not manifest_path.exists() or manifest_path.read_bytes() != manifest_bytes:
                raise ValueError(
                    f"the checkpoint in {self.directory} belongs to another study: the seed, data, "
                    "settings, code or library versions differ. Pass another directory as "
                    "checkpoint, or delete this one to restart."
                )
        elif self._is_writer:
            self.directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(manifest_path) as file:
                file.write(manifest_bytes)

    def restore(self, job_index: int, results: list[np.ndarray]) -> int:
        """Load the saved rows of a job into the start of `results`, and return their count."""
        completed_count, total_count = 0, len(results[0])
        for path in sorted(self.directory.glob(f"job-{job_index}-*.npz")):
            try:
                start = int(path.stem.rpartition("-")[2])
                if start > completed_count or completed_count == total_count:
                    break
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    for leaf_index, result in enumerate(results):
                        values = archive[f"arr_{leaf_index}"][: total_count - start]
                        result[start : start + len(values)] = values
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
                raise ValueError(
                    f"the checkpoint file {path} is corrupt ({error}). Delete it to resume from "
                    "the replicates before it."
                ) from error
            completed_count = max(completed_count, start + len(values))
        self._saved_counts[job_index] = completed_count
        return completed_count

    def is_due(self) -> bool:
        """Whether to save now. The interval grows to 0.5% of the run time, to limit the files."""
        now = time.monotonic()
        interval = max(MIN_SAVE_INTERVAL_SECONDS, (now - self._opened_at) / 200)
        return now - self._saved_at >= interval

    def save(self, job_index: int, results: list[np.ndarray], completed_count: int) -> None:
        """Write the first `completed_count` rows of `results`, except those already saved."""
        start = self._saved_counts[job_index]
        if self._is_writer and completed_count > start:
            with write_atomically(self.directory / f"job-{job_index}-{start:015d}.npz") as file:
                np.savez(file, *(result[start:completed_count] for result in results))
        self._saved_counts[job_index] = max(completed_count, start)
        self._saved_at = time.monotonic()
