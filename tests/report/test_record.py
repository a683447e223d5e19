import json
from types import SimpleNamespace

import pytest
from pyarrow import fs

from raypower.report.record import RecordError, RecordWriter, header, read_record
from raypower.report.summary import summarise
from raypower.train.record_keeping import StoredRecord
from tests.rig import Rig


@pytest.fixture(scope="module")
def job():
    rig = Rig()
    job = rig.start(mode="gpu-red", warmup_steps=20)
    rig.train(360)
    job.word.outcome = "finished"
    job.announce()
    return job


def written(path, lines, **options):
    writer = RecordWriter(path, header("id", "name", {}, simulated=True), **options)
    writer.add(lines)
    return writer


def test_it_has_every_cap_change_with_its_reason_and_gives_a_verdict(job, tmp_path):
    record = read_record(written(tmp_path / "r", job.lines).path)
    assert [c.reason for c in record.changes] == [d["reason"] for d in job.state["decisions"]]
    assert record.changes[-2].caps_w == job.rig.caps_w()
    summary = summarise(record, price_per_kwh=0.5)
    assert summary["verdict"].startswith("By 1 baseline block (simulated): saved ")
    assert summary["saved_money"] == summary["saved_kwh"] / 2 > 0
    assert summary["diagnosis"]["stragglers"][0]["rank"] == 3


def test_it_reads_after_a_crash_in_the_middle_of_a_line(job, tmp_path):
    path = written(tmp_path / "r", job.lines).path
    whole = read_record(path)
    path.write_bytes(path.read_bytes()[:-9])
    cut = read_record(path)
    assert (cut.unread, cut.end, cut.points) == (1, None, whole.points)
    assert summarise(cut)["verdict"].endswith("is still running or was cut off.")


def test_a_runs_folder_is_refused_with_the_records_place(tmp_path):
    with pytest.raises(RecordError, match=r"it is a folder; .* raypower/ID\.jsonl"):
        read_record(tmp_path)


def test_it_stays_within_its_size_and_still_covers_the_run(job, tmp_path):
    sample, change = (
        next(json.loads(x) for x in job.lines if kind in x[:20]) for kind in (b"sample", b"change")
    )
    lines = [json.dumps(sample | {"step": step}).encode() for step in range(50_000)]
    writer = written(
        tmp_path / "r", lines + [json.dumps(change).encode()] * 2000, most_bytes=100_000
    )
    writer.end("finished", 0)
    record = read_record(writer.path)
    assert writer.path.stat().st_size < 100_000
    assert record.points[-1].step > 15_000
    assert len(record.changes) + record.end.changes_left_out == 2000


def test_it_is_copied_to_storage_that_is_not_mounted(job, tmp_path):
    storage = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    stored = StoredRecord(
        job.spec, SimpleNamespace(name="run", storage_path="bucket", storage_filesystem=storage)
    )
    stored.add(job.lines, last=True)
    verdict = stored.end("finished")
    assert summarise(read_record(tmp_path / stored.place))["verdict"] == verdict


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a run record"),
        ("[]", "not a run record"),
        ('{"kind": "header", "format": 3}', "later release"),
    ],
)
def test_what_is_no_record_is_named(tmp_path, text, cause):
    (tmp_path / "r").write_text(text)
    with pytest.raises(RecordError, match=cause):
        read_record(tmp_path / "r")


def test_a_heavy_stage_that_shows_only_after_the_warm_up_is_reported(job, tmp_path):
    record = read_record(written(tmp_path / "r", job.lines).path)
    last = record.findings[-1]
    assert last.tuned
    assert summarise(record)["diagnosis"]["stragglers"] != last.diagnosis["stragglers"]
    last.diagnosis["heavy_stage"] = 1
    assert summarise(record)["diagnosis"]["heavy_stage"] == 1
