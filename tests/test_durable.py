import msgspec
import pytest

from raypower.durable import DurableFile


@pytest.fixture
def file(tmp_path):
    file = DurableFile(tmp_path / "state.json")
    file.write(b'["a long first value"]')
    file.write(b"[2]")
    return file


@pytest.mark.parametrize("copy", [0, 1])
@pytest.mark.parametrize("content", [None, b"", b"[", b"\xff\xff"])
def test_either_copy_is_enough_and_the_damage_is_noticed(file, copy, content):
    assert file.is_as_written
    file.copies[copy].unlink()
    if content is not None:
        file.copies[copy].write_bytes(content)
    assert (file.read(msgspec.json.decode), file.is_as_written) == ([2], False)
    file.write(b"[3]")
    assert [msgspec.json.decode(copy.read_bytes()) for copy in file.copies] == [[3], [3]]


def test_a_copy_that_the_disk_cannot_read_is_passed_over_but_two_are_not_taken_for_damage(file):
    file.path.unlink()
    file.path.mkdir()
    assert file.read(msgspec.json.decode) == [2]
    file.spare.write_text("[")
    with pytest.raises(IsADirectoryError):
        file.read(msgspec.json.decode)


def test_no_whole_copy_is_an_error_and_no_copy_is_none(file):
    file.copies[0].unlink()
    file.copies[1].write_text("[")
    with pytest.raises(msgspec.DecodeError):
        file.read(msgspec.json.decode)
    file.erase()
    assert file.read(msgspec.json.decode) is None


def test_a_small_change_needs_no_new_file_and_no_more_room(file):
    before = [(copy.stat().st_ino, copy.stat().st_size) for copy in file.copies]
    file.write(msgspec.json.encode(["x"] * 1000))
    assert [(copy.stat().st_ino, copy.stat().st_size) for copy in file.copies] == before
