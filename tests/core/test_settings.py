import json
from pathlib import Path

import pytest

from hma_monai import InputError, run_bundle
from hma_monai.core.settings import Many, RunSettings
from hma_monai.pretraining.settings import PretrainingSettings


class Example(RunSettings):
    flag: bool = True
    labels: Many[str] = ()
    count: int = 1


def parse(**values):
    return Example.parse({"dataset_dir": "in", "output_dir": "out"} | values)


def test_values_are_read_as_the_command_line_gives_them():
    assert parse(flag="false").flag is False
    assert parse(labels="Edema").labels == ("Edema",)
    assert parse(labels="Pleural Effusion, Edema").labels == ("Pleural Effusion", "Edema")
    assert parse(output_dir="./2027").output_dir == Path("2027").resolve()
    assert parse(count=None).count == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cuont": 5}, "Unknown key 'cuont'. Did you mean 'count'?"),
        ({"count": "ten"}, "'count' cannot be 'ten'"),
        ({"count": 1.5}, "'count' cannot be 1.5"),
        ({"count": True}, "'count' cannot be True: it needs a value"),
        ({"flag": "perhaps"}, "'flag' cannot be 'perhaps'"),
        ({"dataset_dir": None}, "add --dataset_dir"),
        ({"output_dir": 2027_01_02}, "put ./ before it"),
        ({"device": "gpu"}, "must be auto, cpu, cuda"),
        ({"distributed": True}, "torchrun"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(InputError, match=message):
        parse(**values)


@pytest.fixture
def settings_of(tmp_path):
    """A bundle that only returns its settings."""
    kind = {"_target_": "hma_monai.pretraining.settings.PretrainingSettings", "_mode_": "callable"}
    config = {"settings": {"_target_": "hma_monai.bundle_settings", "kind": kind}, "run": ["$@settings"]}
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "metadata.json").write_text("{}")
    (tmp_path / "configs" / "train.json").write_text(json.dumps(config | {"dataset_dir": "in", "output_dir": "out"}))
    return lambda **overrides: run_bundle(tmp_path, "train", **overrides)


def test_a_bundle_sees_overrides_that_nothing_is_wired_to(settings_of):
    settings = settings_of(compile="false", heads=16, init_weights="null")
    assert isinstance(settings, PretrainingSettings)
    assert (settings.compile, settings.heads, settings.init_weights) == (False, 16, None)
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        settings_of(epoch=3)


def test_a_users_own_variable_is_no_mistake(settings_of):
    assert settings_of(gpus=4, batch_size="$64 * @gpus").batch_size == 256
