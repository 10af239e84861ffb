"""The routes that only our page uses."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse, Response
from pydantic import BaseModel, Field

from ..classifier.heat_maps import heat_map_layer
from ..classifier.model import TITLES
from ..core.errors import InputError
from . import pictures
from .agreement import agreement
from .cases import open_case, tell_dissent
from .exports import BLIND_TABLE, TABLE
from .labels import require_picture
from .loop import Loop
from .worklist import Filter, Mode

_PAGE = Path(__file__).with_name("page")
_TYPES = {".js": "text/javascript", ".css": "text/css"}  # Windows may call a script plain text, which is not run


class Tab(BaseModel):
    reader: str
    holder: str = Field(pattern=r"^\w{1,64}$")
    mode: Mode = "epistemic"
    image: str | None = None

    @property
    def blind(self) -> bool:
        return self.mode in ("blind", "second")


class Save(Tab):
    image: str
    picture: str
    revision: int
    answers: Any


def page_routes(loop: Loop) -> APIRouter:
    router = APIRouter()
    _add_reading(router, loop)
    _add_pictures(router, loop)
    _add_overview(router, loop)

    @router.get("/")
    def page() -> Response:
        return FileResponse(_PAGE / "page.html")

    @router.get("/page/{name}")
    def part(name: str) -> Response:
        if not (_PAGE / name[:64]).is_file():
            raise HTTPException(404, "The page has no such file.")
        return FileResponse(_PAGE / name, media_type=_TYPES.get(Path(name).suffix))

    return router


def _named(loop: Loop, name: str) -> str:
    if not (reader := loop.labels.reader(name)):
        raise InputError("Give your name first: every answer is kept with its reader.")
    return reader


def _add_reading(router: APIRouter, loop: Loop) -> None:
    @router.post("/view/case")
    def case(tab: Tab) -> Any:
        """That of `image`, or else of the next one. Null if none is left."""
        reader = _named(loop, tab.reader)
        image = tab.image or loop.next_image(tab.mode, tab.holder, reader, page=True)
        return image and open_case(loop, image, tab.holder, reader, tab.blind)

    @router.post("/view/hold")
    def hold(tab: Tab) -> Any:
        return loop.worklist.hold(tab.image, tab.holder, _named(loop, tab.reader))

    @router.post("/view/save")
    def save(given: Save) -> Any:
        reader = _named(loop, given.reader)
        with loop.labels.lock:
            warning = loop.save_label(given.image, given.answers, reader, given.picture, given.revision, page=True)
            dissent = "" if given.blind else tell_dissent(loop, given.image, reader, given.answers)
            return loop.labels.version(given.image) | {"warning": f"{dissent} {warning}".strip()}


def _add_pictures(router: APIRouter, loop: Loop) -> None:
    @router.get("/view/image")
    def picture(image: str, picture: str | None = None, small: bool = False) -> Response:
        loop.studies.require_unchanged(image)
        require_picture(loop.studies, image, picture)
        return (pictures.thumbnail if small else pictures.full_picture)(loop.studies.root / image)

    @router.get("/view/map")
    def heat_map(image: str, label: str, reader: str, picture: str | None = None) -> Response:
        require_picture(loop.studies, image, picture)
        loop.labels.note_seen(image, _named(loop, reader))
        return pictures.png(heat_map_layer(loop.heat_map(image, label)))


def _add_overview(router: APIRouter, loop: Loop) -> None:
    folder = loop.settings.output_dir

    @router.get("/view/worklist")
    def worklist(reader: str, words: str = "", show: Filter = "all", start: Annotated[int, Query(ge=0)] = 0) -> Any:
        return loop.worklist.search(words, show, _named(loop, reader), start)

    @router.get("/view/progress")
    def progress() -> Any:
        return {
            "title": TITLES[loop.model.preprocessing.modality],
            "total": len(loop.labels.done),
            "labelled": int(loop.labels.done.sum()),
            "draw": loop.worklist.draw_counts(),
            "tables": {name: str(folder / name) for name in (TABLE, BLIND_TABLE) if (folder / name).exists()},
            "bundle": str(loop.model_folder) if loop.is_retrained else None,
            "round": loop.history.rounds[-1] if loop.history.rounds else None,
            "notes": loop.model.notes,
        }

    @router.get("/view/agreement")
    def readers() -> Any:
        return agreement(loop.labels)

    @router.get("/view/table")
    def table(name: Literal["labels.csv", "blind.csv"]) -> Response:
        return Response(loop.labels.table(name), media_type="text/csv")
