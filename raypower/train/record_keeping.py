"""Keeps a job's run record in its Ray Train storage, where it outlives the cluster."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from pyarrow import fs

from raypower.protocol.messages import JobSpec
from raypower.report.record import RecordWriter, header, read_record
from raypower.report.summary import summarise

_COPY_PERIOD_S = 60.0


class StoredRecord:
    """On a mounted folder it is written in place. To other storage it is copied every minute."""

    def __init__(self, job: JobSpec, run_config: Any) -> None:
        tail = f"{run_config.name}/raypower/{job.id}.jsonl"
        root = str(run_config.storage_path).rstrip("/")
        self._storage = run_config.storage_filesystem
        folder = root
        if self._storage is None:
            whole = root if "://" in root else Path(root).expanduser().absolute()
            self._storage, folder = fs.FileSystem.from_uri(whole)
        self._stored = f"{folder}/{tail}"
        self._is_mounted = isinstance(self._storage, fs.LocalFileSystem)
        self.place = self._stored if self._is_mounted else f"{root.partition('?')[0]}/{tail}"
        path = Path(self._stored) if self._is_mounted else Path(tempfile.mkdtemp(), "record.jsonl")
        simulated = job.settings.get("devices") == "simulated"
        self._writer = RecordWriter(path, header(job.id, job.name, job.settings, simulated))
        self._copied_s = time.monotonic()

    def add(self, lines: list[bytes], last: bool) -> None:
        self._writer.add(lines, last=last)
        if time.monotonic() - self._copied_s > _COPY_PERIOD_S:
            self._copy()

    def end(self, outcome: str) -> str:
        """Returns the verdict."""
        self._writer.end(outcome, time.time())
        verdict = str(summarise(read_record(self._writer.path))["verdict"])
        self._copy()
        if not self._is_mounted:
            shutil.rmtree(self._writer.path.parent)
        return verdict

    def _copy(self) -> None:
        self._copied_s = time.monotonic()
        if not self._is_mounted:
            self._storage.create_dir(self._stored.rpartition("/")[0])
            with self._storage.open_output_stream(self._stored, compression=None) as stored:
                stored.write(self._writer.path.read_bytes())
