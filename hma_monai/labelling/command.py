"""`hma-monai label`."""

import os
import shlex
import signal
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import InputError

INSTALLER = Path(__file__).with_name("install_monai_label.sh")


def label(
    model: str | Path,
    studies: str | Path,
    *,
    output_dir: str | Path | None = None,
    host: str | None = None,
    port: int | None = None,
    max_upload_mb: float | None = None,
    skip_unreadable: bool | None = None,
    blind_share: float | None = None,
    cache_dir: str | Path | None = None,
    device: str | None = None,
    seed: int | None = None,
) -> None:
    """Serve a classifier in MONAI Label, with a page on which to label images and retrain it.

    Args:
        model: a classifier's output_dir, or a packed copy. It is only read.
        studies: a folder of images. They are only read.
        output_dir: a folder of its own for labels and the retrained model; by default `labelling` in the studies.
        host: by default 127.0.0.1. Any address but loopback needs a token in HMA_MONAI_TOKEN.
        port: by default 8000; 0 takes any free one.
        max_upload_mb: the largest request; by default 100.
        skip_unreadable: leave out images that cannot be read, and list them in skipped.csv.
        blind_share: the share of patients who are reserved for blind reading; by default 0.2.
        cache_dir: the pixel and feature cache.
        device: cpu, cuda, cuda:N or mps; by default a GPU if there is one.
        seed: decides the folds, and the order of images at random.
    """
    if not find_spec("monailabel"):
        raise InputError(f"MONAI Label is not installed. In this environment, run: bash {shlex.quote(str(INSTALLER))}")
    from .guards import TOKEN_VARIABLE, Access

    token = os.environ.get(TOKEN_VARIABLE)
    access = Access.parse({"host": host, "port": port, "max_upload_mb": max_upload_mb, "token": token})

    from .loop import loop_settings, open_loop
    from .server import listen, serve

    options = {"skip_unreadable": skip_unreadable, "blind_share": blind_share, "cache_dir": cache_dir}
    settings = loop_settings(
        studies, {"model": model, "output_dir": output_dir, "device": device, "seed": seed} | options
    )
    # The port is taken first: a busy one should not come to light after minutes of feature extraction.
    with suppress(KeyboardInterrupt), listen(access) as listening, open_loop(settings) as loop:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up, as after Ctrl-C
        serve(loop, access, listening)
