"""From the labels' names or descriptions to their embeddings, and to Dict_Text. Nothing else reaches the encoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from ..core.bundles import BUNDLES
from ..core.errors import InputError
from ..core.settings import Settings, Source, UserPath
from ..data.names import label_key
from ..data.tables.table import read_table
from .optimising import cosines

NO_FINDING = "No Finding"
SHIPPED_DESCRIPTIONS = BUNDLES / "chest_xray_zero_shot" / "docs" / "descriptions.csv"
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+(?=[^\sa-z\d])")  # not within "e.g. pus" or "approx. 3 cm"
_PERPLEXITY = 5
_MOST_TOKENS = 512
_LABEL_TITLES, _TEXT_TITLES = ("label", "finding", "name"), ("description", "text")


class TextSettings(Settings):
    text_encoder: Source = "sentence-transformers/all-mpnet-base-v2"
    """A Hugging Face text encoder, by hub name or folder."""
    text_pooling: Literal["pooler", "mean"] | None = None
    """A sentence's embedding: BERT's `pooler`, tanh(Linear([CLS])), or the `mean` over its tokens. By default the
    pooler for a BERT that has one and is not named as a sentence-transformers model, and otherwise the mean."""
    descriptions: dict[str, str] | UserPath | None = None
    """Your own texts for the findings: {label: text}, or a table with the columns `label` and `description`."""
    shipped_descriptions: bool = True
    """For a label that `descriptions` lacks, use the bundle's model-written text if it has one, and not the name."""
    text_tsne: int | None = Field(None, ge=2)
    """Take Dict_Text from a t-SNE projection of this many dimensions (the paper's are 192, 384 and 576)."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    names: tuple[str, ...]
    embeddings: Tensor
    """(names, width), centred on their mean: what all the texts share says nothing about any."""
    origin: str = ""
    """How they were made, in a phrase without paths."""

    @classmethod
    def of(cls, names: Sequence[str], embeddings: Tensor, origin: str = "") -> Self:
        return cls(tuple(names), embeddings - embeddings.mean(0), origin)

    @property
    def dictionary(self) -> Tensor:
        """Dict_Text: (names, names) cosines."""
        return cosines(self.embeddings, self.embeddings)

    def similarities(self, rows: Sequence[str], columns: Sequence[str]) -> Tensor:
        """That part of Dict_Text."""
        return cosines(self.select(rows).embeddings, self.select(columns).embeddings)

    def select(self, names: Sequence[str]) -> Self:
        return replace(self, names=tuple(names), embeddings=self.embeddings[[self.names.index(n) for n in names]])

    def shuffled(self, names: Sequence[str], seed: int) -> Self:
        """Each of `names` with the embedding of another of them."""
        circle = np.random.default_rng(seed).permutation([self.names.index(name) for name in names])
        order = np.arange(len(self.names))
        order[circle] = np.roll(circle, 1)
        return replace(self, embeddings=self.embeddings[order])


def load_vocabulary(texts: Mapping[str, str], settings: TextSettings, seed: int) -> Vocabulary:
    """From each label's text."""
    embeddings, pooling = embed(list(texts.values()), settings.text_encoder, settings.text_pooling)
    folder = Path(settings.text_encoder).expanduser()
    origin = f"{folder.resolve().name if folder.exists() else settings.text_encoder} ({pooling})"
    for name, row in zip(texts, embeddings, strict=True):
        if len(alike := [other for other, same in zip(texts, (embeddings == row).all(1), strict=True) if same]) > 1:
            raise InputError(
                f"'{name}' and '{alike[1]}' read the same to {settings.text_encoder}, so they cannot be told apart. "
                "Give them different `descriptions`, in a language that the encoder knows."
            )
    if settings.text_tsne:
        embeddings = torch.from_numpy(tsne(embeddings, settings.text_tsne, seed, method="exact"))
        origin += f", projected to {settings.text_tsne} dimensions by t-SNE"
    return Vocabulary.of(list(texts), embeddings.float(), origin)


def read_descriptions(source: Mapping[str, str] | Path | None, labels: Sequence[str]) -> dict[str, str]:
    """The description of each of `labels` that has one."""
    pairs: Any
    if isinstance(source, Path):
        table = read_table(source, _LABEL_TITLES)
        pairs = zip(table.require(*_LABEL_TITLES).parse(str), table.require(*_TEXT_TITLES).parse(str), strict=True)
    else:
        pairs = (source or {}).items()
    found: dict[str, str] = {}
    for name, text in pairs:
        if text.strip() and found.setdefault(label_key(name), text.strip()) != text.strip():
            raise InputError(f"`descriptions` has two texts for '{name}'. Keep one of them.")
    return {label: found[label_key(label)] for label in labels if label_key(label) in found}


def label_descriptions(settings: TextSettings, labels: Sequence[str]) -> dict[str, str]:
    """The user's description of each of `labels`, or else the shipped one, where there is either."""
    shipped = read_descriptions(SHIPPED_DESCRIPTIONS if settings.shipped_descriptions else None, labels)
    return shipped | read_descriptions(settings.descriptions, labels)


@torch.no_grad()
def embed(texts: Sequence[str], encoder: str, pooling: str | None = None) -> tuple[Tensor, str]:
    """(texts, width), and the pooling used. A text's embedding is the mean of its sentences' unit vectors.

    That does better than encoding the text whole. Sentences go one by one, which needs no padding token.
    """
    tokenizer, model, has_pooler = _load_encoder(encoder)
    if pooling is None:  # other kinds carry a pooler that their training never used
        is_bert = model.config.model_type == "bert" and "sentence-transformers" not in encoder
        pooling = "pooler" if is_bert and has_pooler else "mean"
    if pooling == "pooler" and not has_pooler:
        raise InputError(f"The text encoder '{encoder}' has no trained pooler. Use --text_pooling mean.")

    def encode(sentence: str) -> Tensor:
        output = model(**tokenizer(sentence, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt"))
        return F.normalize((output.pooler_output if pooling == "pooler" else output.last_hidden_state.mean(1)).float())

    by_text = [torch.cat([encode(sentence) for sentence in _BETWEEN_SENTENCES.split(text)]) for text in texts]
    return torch.stack([sentences.mean(0) for sentences in by_text]), pooling


def _load_encoder(encoder: str) -> tuple[Any, Any, bool]:
    """The tokenizer, the model, and whether it has a pooler with weights. No code from the hub is run."""
    transformers, source = from_extra("transformers"), str(Path(encoder).expanduser())
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every weight of a checkpoint's unused heads
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model, found = transformers.AutoModel.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # the client's failures share no base class
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot load the text encoder '{encoder}' ({reason}). Check the name, or copy the model's folder to "
            "this machine and give its path as --text_encoder."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):  # they would be random
        raise InputError(f"The text encoder '{encoder}' lacks weights such as {missing[0]}. Choose another.")
    has_pooler = getattr(model, "pooler", None) is not None and not found["missing_keys"]
    return tokenizer, model.get_encoder() if model.config.is_encoder_decoder else model, has_pooler


def tsne(points: Tensor, dimensions: int, seed: int, perplexity: float = _PERPLEXITY, **options: Any) -> np.ndarray:
    projection = from_extra("sklearn.manifold").TSNE(
        dimensions, perplexity=min(perplexity, len(points) - 1), init="random", random_state=seed, **options
    )
    return projection.fit_transform(points.numpy())


def from_extra(module: str) -> Any:
    """A module of the `text` extra, which a trained bundle does without."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"Zero-shot training needs {module.partition('.')[0]}. Run: pip install transformers scikit-learn"
        ) from error
