import html
import re
import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from raypower.cli import main
from raypower.report import plots
from raypower.report.record import read_record

NAME = "<script>document.title='x'</script> $\\frac$ {{ 7 * 7 }}"


def page(folder, gpus):
    (folder / "job.yaml").write_text(f"mode: gpu-red\nname: >-\n  {NAME}")
    record, path = str(folder / "run.jsonl"), folder / "run.html"
    for arguments in (
        [
            "simulate",
            "--config",
            folder / "job.yaml",
            "--gpus",
            gpus,
            "--steps",
            120,
            "--record",
            record,
        ],
        ["report", record, "--output", path, "--price", "0.2", "--currency", "<i>"],
    ):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
    return path


def test_the_verdict_comes_first_names_stay_text_and_nothing_is_fetched(tmp_path):
    text = page(tmp_path, 8).read_text()
    assert text.index('id="verdict"') < text.index("Wh</b>") < text.index("<img")
    assert not re.search(r"<b>0\.0+ k?Wh", text)
    assert NAME in html.unescape(text)
    assert not re.search(r"<script|<i>|href=|src=\"(?!data:)", text)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("gpus", [8, 1024])
def test_in_a_browser_every_picture_loads_and_nothing_overflows(tmp_path, gpus):
    (tmp_path / "frame.html").write_text(
        f"""<iframe width=1000 src="{page(tmp_path, gpus).name}" onload="
        const page = this.contentDocument;
        document.body.innerText = 'SEEN ' + JSON.stringify([
          [...page.images].filter(image => image.naturalWidth > 1000).length,
          page.documentElement.scrollWidth <= 1000,
          page.title.startsWith('\\x3cscript')])"></iframe>"""
    )
    flags = (
        *("--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={tmp_path / 'profile'}",
    )
    shown = subprocess.run(
        ["chromium", *flags, tmp_path / "frame.html"], capture_output=True, text=True
    )
    assert "SEEN [4,true,true]" in shown.stdout, shown.stderr[-2000:]


def test_a_budget_is_not_drawn_across_a_time_with_no_limit(tmp_path, monkeypatch):
    page(tmp_path, 8)
    record = read_record(tmp_path / "run.jsonl")
    record.findings[1].budgets[0].limit_w = None
    record.findings[2].budgets.clear()
    figure = Figure()
    monkeypatch.setattr(plots, "png", lambda _, draw: draw(figure))
    plots.budgets(record)
    limit, caps, _ = (np.isnan(line.get_ydata()[:4]).tolist() for line in figure.axes[0].lines)
    assert (limit, caps) == ([False, True, True, False], [False, False, True, False])
