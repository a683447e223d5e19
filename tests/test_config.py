from pathlib import Path

import numpy as np
import pytest

from raypower import Config, ConfigError

CONFIGS = Path(__file__).parents[1] / "configs"


def test_the_default_changes_nothing():
    assert Config().mode == "observe"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budgt_w": 900}, "unknown setting 'budgt_w' (did you mean 'budget_w'?)"),
        ({"zzz": 1}, "unknown setting 'zzz' (the settings are mode, name,"),
        ({"budget_w": "lots"}, "budget_w='lots' should be a valid number"),
        ({"budget_w": True}, "budget_w=True should be a valid number"),
        ({"budget_w": -5}, "budget_w=-5 should be greater than 0"),
        ({"budget_w": float("nan")}, "budget_w=nan should be a finite number"),
        ({"mode": "fast"}, "mode='fast' should be 'observe', 'gpu-red'"),
        ({"warmup_steps": 1.5}, "warmup_steps=1.5 should be a valid integer"),
        ({"min_cap_w": 500, "max_cap_w": 400}, "min_cap_w=500 is above max_cap_w=400"),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_it(settings, message):
    with pytest.raises(ConfigError) as caught:
        Config(**settings)
    assert str(caught.value).startswith(message)
    assert "\n" not in str(caught.value)


def test_numpy_scalars_from_a_search_space_are_accepted():
    config = Config(budget_w=np.float32(900), warmup_steps=np.int64(3))
    assert (config.budget_w, config.warmup_steps) == (900, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mode: [", "not valid YAML"),
        ("- gpu-red", "expected `key: value` lines"),
        ("mood: gpu-red", "unknown setting 'mood'"),
        ("1: 2", "unknown setting '1'"),
        (None, "cannot read the config"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    path = tmp_path / "power.yaml"
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError) as caught:
        Config.load(path)
    assert str(caught.value).startswith(f"{path}: {cause}")


def test_a_file_of_comments_gives_the_defaults(tmp_path):
    (tmp_path / "power.yaml").write_text("# mode: gpu-red\n")
    assert Config.load(tmp_path / "power.yaml") == Config()


@pytest.mark.parametrize("mode", Config.model_fields["mode"].annotation.__args__)
def test_each_mode_has_an_example(mode):
    assert Config.load(CONFIGS / f"{mode}.yaml").mode == mode
