"""A trained classifier as a stored bundle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..core import stored
from ..core.config import FROM_BACKBONE, NO_TRANSFORMS, SIMPLE_INFERER, Config
from ..core.definitions import TARGET, instantiate
from ..core.errors import InputError
from ..core.files import fingerprint
from ..networks.state_dicts import load_strictly, weights_hash
from ..transforms import pipeline
from ..transforms.pipeline import Pipeline
from ..transforms.preprocessing import Preprocessing
from .model import Component, Model
from .network import Classifier

M = TypeVar("M", bound=Model)
AFTER_THE_NETWORK = {"inferer": SIMPLE_INFERER, "postprocessing": NO_TRANSFORMS}
_CARD = Path(__file__).with_name("card.md.jinja")


def require_storable(head: str) -> None:
    if head == "knn":
        raise InputError(
            "A k-NN head holds every training patient's features, so it is never stored. "
            "Score it with evaluate.json, or train another head."
        )


def save_model(folder: Path, model: Model, scores: Mapping[str, Mapping[str, Mapping[str, str]]]) -> None:
    """Make `folder` a complete bundle.

    Args:
        scores: the model card's tables, as {caption: {label: {metric: value}}}.
    """
    classifier = model.classifier
    require_storable(classifier.readout.head)
    # MONAI parses the metadata as a config, in which a leading %, @ or $ is an instruction. So `columns` is one text.
    labels = [f" {label}" if label.startswith(("%", "@", "$")) else label for label in model.labels]
    spec = {
        "labels": labels,
        "preprocessing": model.preprocessing.part(Preprocessing).model_dump(),
        "unit": model.unit,
        "table_policy": {
            key: json.dumps(value) if isinstance(value, dict) else value for key, value in model.table_policy.items()
        },
        "training_fingerprint": model.training_fingerprint,
        "pretrained_on": list(model.pretrained_on),
        "facts": dict(model.facts),
        "notes": list(model.notes),
    } | ({"verdicts": list(model.verdicts)} if model.verdicts else {})
    components = {
        "network_def": {TARGET: f"hma_monai.{model.build.__name__}", **classifier.definition()},
        "preprocessing": model.preprocessing.definition(classifier.image_size),
    } | {name: own.definition for name in AFTER_THE_NETWORK if (own := getattr(model, name))}
    stored.write_bundle(
        folder,
        stored.StoredBundle(kind=model.kind, spec=spec, weights=classifier.state_dict()),
        template=model.bundles[model.preprocessing.modality],
        components=components,
        image_shape=(model.preprocessing.channels, classifier.image_size),
        output=stored.vector_output("classes", len(labels), labels, (0, 1)),
        card=stored.render_card(_CARD, model=model, scores=scores),
    )


def model_identity(model: Model) -> dict[str, str]:
    """For a run's record: hashes of all that decides the model's predictions."""
    parts = {name: own.definition for name in AFTER_THE_NETWORK if (own := getattr(model, name))}
    parts |= {"preprocessing": model.preprocessing.model_dump(), "network_def": model.classifier.definition()}
    return {"weights": weights_hash(model.classifier.state_dict())} | {
        name: fingerprint(part) for name, part in parts.items()
    }


def load_model(folder: str | Path) -> Model:
    """The classifier in a training run's `output_dir`, or in a packed copy of it; on the CPU."""
    return read_model(Path(folder), Model)


def read_model(folder: Path, kind: type[M], running: Config | None = None) -> M:
    """The model that the bundle's inference config defines, but for what the `running` config says otherwise."""
    bundle, running = stored.read_bundle(folder, kind.kind), running or Config()
    own, spec = Config.read(folder / stored.INFERENCE), bundle.spec

    def config_of(name: str, *as_shipped: Any) -> Config:
        return running if running.decides(name, folder, *as_shipped) else own

    def component(name: str) -> Component | None:
        config = config_of(name, AFTER_THE_NETWORK[name])
        built = config.build_changed(name, AFTER_THE_NETWORK[name])
        return None if built is None else Component(config.definition(name), built)

    builder = f"hma_monai.{kind.build.__name__}"
    config = config_of("network_def", {TARGET: builder}, {TARGET: builder, "outputs": 1}, FROM_BACKBONE)
    classifier = instantiate(config.portable("network_def"), "network_def")
    if not isinstance(classifier, Classifier):
        raise InputError(f"'network_def' must be a {builder} that fits the weights. Another network needs training.")
    load_strictly(classifier, bundle.weights, folder)
    keys, size = Preprocessing.parse(spec["preprocessing"]), classifier.image_size
    config = config_of(pipeline.ID, *pipeline.AS_SHIPPED)
    preprocessing = Pipeline.of(config.portable(pipeline.ID), keys, size)
    if config is running and not running.is_in(folder):
        theirs = Pipeline.of(own.definition(pipeline.ID), keys, size)
        if theirs.transform not in (None, preprocessing.transform):
            raise InputError(
                f"{folder} has a 'preprocessing' of its own ({theirs.describe()}), which this one would replace. "
                f"To change it, run that bundle's {stored.INFERENCE} with your overlay."
            )
    return kind(
        classifier=classifier,
        labels=tuple(label.strip() for label in spec["labels"]),
        preprocessing=preprocessing,
        unit=spec.get("unit", "image"),
        inferer=component("inferer"),
        postprocessing=component("postprocessing"),
        table_policy=spec["table_policy"],
        training_fingerprint=spec["training_fingerprint"],
        pretrained_on=tuple(spec.get("pretrained_on", ())),
        facts=spec["facts"],
        notes=tuple(spec["notes"]),
        verdicts=tuple(spec.get("verdicts", ())),
    )
