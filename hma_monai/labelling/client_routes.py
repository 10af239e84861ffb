"""Routes for MONAI Label's client, in place of stock ones that are unsafe or fail on a malformed request.

Those leave uploads in the shared temporary folder, and train in a process that takes longer to start than we to train.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from fastapi import APIRouter, Form, HTTPException, UploadFile
from pydantic import BaseModel, ValidationError

from ..core.errors import InputError
from ..data.images.reader import SUFFIXES

if TYPE_CHECKING:
    from .app import LabellingApp

MODEL = "classifier"


class Params(BaseModel):
    """What we read of a request's `params`."""

    client_id: str | int | None = None
    image: str | None = None
    picture: str | None = None
    revision: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"params must be JSON such as {{}}. {problem['msg']}: {problem['loc']}") from None


def require_final(tag: str) -> None:
    if tag != "final":
        raise InputError(f"Only labels with the tag 'final' are kept, not '{tag}'.")


def client_routes(app: "LabellingApp") -> APIRouter:
    router, loop = APIRouter(), app.loop
    last: dict[str, Any] = {}

    @router.post("/infer/{model}")
    def infer(
        model: str,
        image: str = "",
        params: Annotated[str, Form()] = "{}",
        file: UploadFile | None = None,
        output: Literal["json", "all"] = "json",
    ) -> Any:
        given = Params.parse(params)
        request = {"model": model, "image": given.image or image, "reader": loop.labels.reader(given.client_id)}
        with tempfile.TemporaryDirectory(prefix="hma-monai-") as private:
            return app.infer(request | {"upload": file and _written(file, Path(private))})

    @router.put("/datastore/label")
    def save(image: str, label: UploadFile, params: Annotated[str, Form()] = "{}", tag: str = "") -> Any:
        require_final(tag or "final")
        given = Params.parse(params)
        try:
            answers = json.load(label.file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"A label must be JSON: {error}") from None
        warning = loop.save_label(image, answers, loop.labels.reader(given.client_id), given.picture, given.revision)
        return {"image": image, "label": image} | ({"warning": warning} if warning else {})

    @router.post("/train/")
    @router.post("/train/{model}")
    def train(model: str = MODEL) -> Any:
        nonlocal last
        start = time.monotonic()
        try:
            result = app.train({"model": model})
        except Exception as error:
            last = {"status": "ERROR", "details": [str(error)]}
            raise
        last = {"status": "DONE", "seconds": round(time.monotonic() - start, 2), "result": result}
        return last

    @router.get("/train/")
    def status(check_if_running: bool = False) -> Any:
        if check_if_running or not last:  # whoever starts a training waits for its end
            raise HTTPException(404, "No training is running." if check_if_running else "There was no training yet.")
        return last

    return router


def _written(file: UploadFile, folder: Path) -> Path:
    """Of its name, only a known ending is kept."""
    path = folder / f"upload{next((each for each in SUFFIXES if (file.filename or '').lower().endswith(each)), '')}"
    with path.open("wb") as copy:
        shutil.copyfileobj(file.file, copy)
    return path
