import json

import pytest

from raypower.protocol import commands
from raypower.protocol.messages import VersionError

# As the first release's client sends them.
SENT = [
    ("up", {"settings": {"budget_w": 900}, "keep": True}, commands.Up({"budget_w": 900}, True)),
    ("up", {"settings": {}}, commands.Up({})),
    (
        "budget",
        {"level": "cluster", "watts": "3 kW", "wall": False},
        commands.SetBudget("cluster", "3 kW"),
    ),
    ("mode", {"job": "j", "mode": "observe"}, commands.SetMode("j", "observe")),
    ("pause", {"job": "j"}, commands.Pause("j")),
    ("resume", {"job": "j"}, commands.Resume("j")),
    ("restore", {"force": True}, commands.Restore(True)),
    ("doctor", {}, commands.Doctor()),
]


@pytest.mark.parametrize(("verb", "arguments", "command"), SENT)
def test_a_command_travels_as_it_did_in_the_first_release(verb, arguments, command):
    assert commands.from_request({"protocol": 1, "verb": verb, "arguments": arguments}) == command
    request = json.loads(json.dumps(commands.as_request(command)))
    assert request["verb"] == verb
    assert arguments.items() <= request["arguments"].items()


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"protocol": 2}, "was sent 2"),
        ({"verb": "levitate"}, "no command 'levitate'"),
        ({"arguments": {"job": "j", "until": 5}}, "until"),
    ],
)
def test_a_later_clients_command_is_refused_with_the_side_to_upgrade(changed, named):
    with pytest.raises(VersionError, match=f"{named}.*raypower up --replace"):
        commands.from_request(commands.as_request(commands.Pause("j")) | changed)
