"""What `pip install .` leaves alone, and that each lower bound is one that the tests run on."""

import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).parents[2]
# Python 3.10 has no TOML parser.
PYPROJECT = (ROOT / "pyproject.toml").read_text()


def by_name(lines):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {requirement.name: requirement.specifier for requirement in requirements}


def listed_in(path):
    return by_name((ROOT / path).read_text().splitlines())


def bound(specifiers, operator):
    [version] = [Version(one.version) for one in specifiers if one.operator == operator]
    return version


@pytest.fixture(scope="module")
def accepted():
    block = re.search(r"^dependencies = \[$(.*?)^\]$", PYPROJECT, re.M | re.S)[1]
    return by_name(re.findall(r'^ +"(.+)",$', block, re.M))


def test_the_python_of_rays_images_is_accepted():
    assert "3.10.0" in SpecifierSet(re.search(r'^requires-python = "(.+)"$', PYPROJECT, re.M)[1])


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        ("ray", "2.51.0"),
        ("ray", "2.52.0"),
        ("torch", "2.6.0+cu124"),
        ("torch", "2.6.0a0+ecf3bae40a.nv25.1"),
        ("torch", "2.10.0a0+b558c986e8.nv25.11"),
    ],
)
def test_an_images_ray_and_torch_are_left_alone(accepted, name, installed):
    # As pip asks of what is installed.
    assert accepted[name].contains(installed, prereleases=True)


def test_each_lower_bound_but_torchs_is_the_version_that_the_oldest_tests_install(accepted):
    oldest = listed_in("requirements-oldest.txt")
    names = accepted.keys() - {"torch"}
    floors = {name: bound(accepted[name], ">=") for name in names}
    assert floors == {name: bound(oldest[name], "==") for name in names}


def test_the_keeper_alone_accepts_the_same_versions(accepted):
    keeper = listed_in("configs/keeper/requirements.txt")
    assert keeper == {name: accepted[name] for name in keeper}
