import pytest

from hma_monai import InputError
from hma_monai.core.files import write_text
from hma_monai.core.runs import claiming_output
from hma_monai.core.settings import RunSettings


def run(folder, kind="training", data="abc", writes=True, **keys):
    with claiming_output(RunSettings(dataset_dir="in", output_dir=folder, **keys), kind, {"data": data}, ["result"]):
        if writes:
            (folder / "result").write_text(str(keys))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: 0 then, 1 now"),
        ({"data": "xyz"}, "data: 'abc' then"),
        ({"kind": "other"}, "training then"),
    ],
)
def test_another_run_is_refused_with_the_difference(tmp_path, change, message):
    run(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        run(tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_same_run_may_come_back_on_another_device(tmp_path):
    run(tmp_path)
    run(tmp_path, device="cpu")
    assert "cpu" in (tmp_path / "result").read_text()


def test_a_run_that_left_no_result_can_be_corrected(tmp_path):
    run(tmp_path, writes=False)
    run(tmp_path, seed=1)
    assert "seed" in (tmp_path / "result").read_text()


@pytest.mark.parametrize("name", ["result", "splits.csv", "run.json"])
def test_a_strangers_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"already holds .*{name}"):
        run(tmp_path)


def test_two_runs_cannot_write_at_once(tmp_path):
    settings = RunSettings(dataset_dir="in", output_dir=tmp_path)
    with claiming_output(settings, "training", {}, []), pytest.raises(InputError, match="Another run is writing"):
        run(tmp_path)


def test_a_corrected_run_inherits_nothing_from_the_failed_one(tmp_path):
    settings = RunSettings(dataset_dir="in", output_dir=tmp_path)
    with claiming_output(settings, "prediction", {}, ["result", "skipped.csv"]):
        for name in ("skipped.csv", "splits.csv", ".unfinished/chunk/predictions.csv"):
            write_text(tmp_path / name, "old")
    run(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"run.json", "result"}


def test_half_written_files_are_removed_from_the_runs_own_folders_only(tmp_path):
    partial = f".partial-{'0' * 32}.pt"
    ours, others = [partial, f"models/{partial}", f"models/a/{partial}"], [f"other_run/{partial}", ".partial-notes"]
    for name in ours + others:
        write_text(tmp_path / name, "half")
    settings = RunSettings(dataset_dir="in", output_dir=tmp_path)
    with claiming_output(settings, "training", {}, ["models/model.pt"]):
        assert [name for name in ours + others if (tmp_path / name).exists()] == others
