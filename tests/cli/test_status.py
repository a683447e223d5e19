import socket

import pytest
from click.testing import CliRunner

from raypower.cli import main, render
from raypower.cluster import view
from tests.rig import Rig


def shown(state):
    console = render.console()
    with console.capture() as capture:
        console.print(render.status(state))
    return capture.get()


def test_it_shows_budget_straggler_and_reasons_and_a_name_stays_text(tmp_path):
    rig = Rig(tmp_path, mode="gpu-realloc", budget_w=2200)
    rig.start()
    rig.train(12)
    state = view.describe(rig.arbiter.jobs(), rig.now_s)
    state["jobs"][0]["name"] = "[red]x\x1b[2J:smile:"
    text = shown(state)
    assert r"[red]x\x1b[2J:smile: (j): gpu-realloc, balancing" in text
    assert "job budget 2200 W: in-force" in text
    assert "straggler: rank 3" in text
    assert "g3 is last" in text


def test_with_no_coordinator_it_says_how_one_starts():
    assert "starts with the first attached job" in shown(view.no_coordinator())


@pytest.mark.parametrize("address", ["head", "127.0.0.1:port", "http://127.0.0.1:8265"])
def test_an_address_of_the_wrong_form_is_named(address):
    result = CliRunner().invoke(main, ["status", "--address", address])
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"{address!r} is not the HOST:PORT" in result.stderr


def test_a_dead_address_fails_without_rays_retries():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = CliRunner().invoke(main, ["status", "--address", address])
    assert result.exit_code == 1
    assert f"no Ray cluster answers at {address}" in result.stderr
