import pytest

from raypower.protocol.ids import ANOTHER_CLIENT, CLUSTER, LevelName, NodeKey, Owner, attempt_id


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (NodeKey("ab12"), "ab12"),
        (NodeKey("ab12", is_simulated=True), "ab12+simulated"),
        (Owner(attempt_id("job", "7f"), 3), "job/7f#3"),
        (LevelName("cluster"), "cluster"),
        (LevelName("job", "a:b"), "job:a:b"),
    ],
)
def test_an_id_has_the_text_that_the_first_release_stored(value, text):
    assert str(value) == text
    assert type(value).parse(text) == value


def test_only_a_job_is_an_owner_with_a_job_id():
    assert Owner.parse("job/7f#3").job_id == "job"
    assert (Owner.parse(CLUSTER), Owner.parse(ANOTHER_CLIENT)) == (None, None)


@pytest.mark.parametrize("text", ["j", "j/\n#x", "j/#" + "9" * 5000])
def test_a_keeper_can_name_the_job_in_whatever_a_client_sends(text):
    assert Owner.parse(text).job_id == "j"
