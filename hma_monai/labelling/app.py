"""Our MONAI Label app: the loop, in the terms of MONAI Label 0.8.5. Import it through `server.load_monai_label`."""

from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from .. import __version__
from ..classifier.model import TITLES
from ..core.errors import InputError, did_you_mean
from ..data.images.reader import UnreadableImage
from .bundle import FACT
from .client_routes import MODEL, require_final
from .loop import Loop
from .worklist import Mode

Json = dict[str, Any]


class LabellingApp(MONAILabelApp):
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        title = TITLES[loop.model.preprocessing.modality]
        super().__init__("", "", {}, "hma-monai", title, __version__, list(loop.model.labels))

    def init_datastore(self) -> "_Datastore":
        return _Datastore(self.loop)

    def init_infers(self) -> dict[str, InferTask]:
        return {MODEL: _Predict(self.loop)}

    def init_trainers(self) -> dict[str, TrainTask]:
        return {MODEL: _Retrain(self.loop)}

    def init_strategies(self) -> dict[str, Strategy]:
        return {
            "epistemic": _Choose(self.loop, "epistemic", "The image with the highest model uncertainty"),
            "random": _Choose(self.loop, "random", "Any unlabelled image"),
        }

    def infer(self, request: Json, datastore: Any = None) -> Json:
        """The stock method opens any path on the server."""
        return _named(self._infers, "model", request["model"])(request)[1]

    def train(self, request: Json) -> Json:
        return _named(self._trainers, "model", request["model"])(request, self._datastore)

    def next_sample(self, request: Json) -> Json:
        return _named(self._strategies, "strategy", request["strategy"])(request, self._datastore)

    def on_init_complete(self) -> None:
        """The stock method starts background jobs that we have no use for."""


def _named(tasks: Json, kind: str, name: Any) -> Any:
    if str(name) not in tasks:
        raise InputError(f"There is no {kind} '{name}'.{did_you_mean(str(name), tasks)} Use {' or '.join(tasks)}.")
    return tasks[name]


class _Predict(InferTask):
    def __init__(self, loop: Loop) -> None:
        super().__init__(InferType.CLASSIFICATION, loop.model.labels, 2, "Calibrated probabilities with uncertainty")
        self.loop = loop

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Json) -> tuple[None, Json]:
        """`request` has the `image` and the `reader`, or the path of an `upload` that the route has written."""
        image, loop = request["image"], self.loop
        state: Json = {"saved": {}}
        if request["upload"]:
            try:
                rows = loop.predict_file(request["upload"])
            except UnreadableImage as error:
                raise UnreadableImage("the upload", error.reason) from None
        else:
            loop.labels.note_seen(image, request["reader"])
            rows, state = loop.predict(image), {"saved": loop.labels.answers(image), **loop.labels.version(image)}
        # idx, label and score are what MONAI Label's own classifiers return.
        prediction = [{"idx": index, "score": row["probability"], **row} for index, row in enumerate(rows)]
        return None, {"prediction": prediction, **state}


class _Retrain(TrainTask):
    def __init__(self, loop: Loop) -> None:
        super().__init__("Updates the head with the labels so far, from cached features")
        self.loop = loop

    def stats(self) -> Json:
        model = self.loop.model
        return {"retrained": model.facts.get(FACT), "notes": model.notes}

    def __call__(self, request: Json, datastore: Any) -> Json:
        loop = self.loop
        return loop.retrain() | {"bundle": str(loop.model_folder if loop.is_retrained else loop.settings.model)}


class _Choose(Strategy):
    def __init__(self, loop: Loop, mode: Mode, description: str) -> None:
        super().__init__(description)
        self.loop, self.mode = loop, mode

    def __call__(self, request: Json, datastore: Any) -> Json:
        reader = self.loop.labels.reader(request.get("client_id"))
        image = self.loop.next_image(self.mode, f"client {reader}", reader)
        return {"id": image, **self.loop.labels.version(image)} if image else {}


class _Datastore:
    """The part of MONAI Label's `Datastore` that the open routes call. The stock one writes among the images."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def status(self) -> Json:
        return {"total": len(self.loop.studies.ids), "completed": int(self.loop.labels.done.sum())}

    def json(self) -> Json:
        labelled = self.loop.labels.labelled()
        labels = {image: {"final": {"info": answers}} for image, answers in labelled.items()}
        return {"objects": {image: {"labels": labels.get(image, {})} for image in self.loop.studies.ids}}

    def datalist(self) -> list[Json]:
        return [{"image": image, "label": answers} for image, answers in self.loop.labels.labelled().items()]

    def get_image_info(self, image: str) -> Json:
        return {}

    def update_image_info(self, image: str, info: Json) -> None:
        """MONAI Label notes here when it offered an image. The worklist keeps that count itself."""

    def get_label_uri(self, image: str, tag: str) -> str:
        return str(self.loop.labels.exports.path(self._checked(image, tag)))

    def remove_label(self, image: str, tag: str) -> None:
        self.loop.labels.remove(self._checked(image, tag))

    def _checked(self, image: str, tag: str) -> str:
        require_final(tag)
        self.loop.studies.row(image)
        return image
