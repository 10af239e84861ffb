import csv
import errno
import resource
import signal

import pandas as pd
import pytest
import torch

from hma_monai import InputError
from hma_monai.core.files import replacing, save_tensors, write_csv, write_text


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")
    with pytest.raises(InputError, match="disk is full"), replacing(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_that_the_system_cuts_short_is_explained(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(InputError, match="disk is full"):
            save_tensors(tmp_path / "large.pt", {"weights": torch.zeros(1_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_the_longest_name_that_the_system_allows_can_be_written(tmp_path):
    write_text(tmp_path / ("x" * 250 + ".json"), "whole")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", pd.DataFrame({"=name": ["=1+1", "@x", "plain", None], "value": [-1.5, 0, 1, 2]}))
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert rows == [["'=name", "value"], ["'=1+1", "-1.5"], ["'@x", "0.0"], ["plain", "1.0"], ["", "2.0"]]
