import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hma_monai import InputError
from hma_monai.data.names import CHEXPERT_LABELS, NIH_LABELS
from hma_monai.zero_shot.task import Task
from hma_monai.zero_shot.text import (
    TextSettings,
    Vocabulary,
    embed,
    label_descriptions,
    load_vocabulary,
    read_descriptions,
)

TEXTS = {"Edema": "edema", "Mass": "a mass", "Hernia": "hernia"}


def test_pooling_is_the_papers_or_the_mean(tiny_encoder, quick):
    from transformers import AutoTokenizer, BertModel

    folder = quick["text_encoder"]
    model = BertModel.from_pretrained(folder)
    tokens = model(**AutoTokenizer.from_pretrained(folder)("a mass", return_tensors="pt")).last_hidden_state[0]
    torch.testing.assert_close(
        embed(["edema", "a mass"], folder)[0][1], F.normalize(model.pooler.dense(tokens[0]).tanh(), dim=0)
    )
    torch.testing.assert_close(embed(["a mass"], folder, "mean")[0][0], F.normalize(tokens.mean(0), dim=0))

    without = tiny_encoder(pooler=False)
    assert embed(["edema"], without)[1] == "mean"
    with pytest.raises(InputError, match="no trained pooler"):
        embed(["edema"], without, "pooler")


def test_each_sentence_counts_the_same(quick):
    sentences = ["Fluid, e.g. pus, of approx. 3 cm.", "Acute!", "In inpatients"]
    found = embed([*sentences, " ".join(sentences)], quick["text_encoder"])[0]
    torch.testing.assert_close(found[:3].norm(dim=1), torch.ones(3))  # so none of them was cut in two
    torch.testing.assert_close(found[3], found[:3].mean(0))


def test_the_users_descriptions_come_before_the_shipped_ones():
    labels, own = [*CHEXPERT_LABELS, *NIH_LABELS, "rib_fracture"], {"Edema": "wet lungs"}
    found = label_descriptions(TextSettings(descriptions=own), [*labels, "Bezoar"])
    assert set(found) == set(labels)
    assert found["Edema"] == "wet lungs"
    assert label_descriptions(TextSettings(descriptions=own, shipped_descriptions=False), labels) == own


def test_the_dictionary_by_hand():
    words = Vocabulary.of("abc", torch.tensor([[6.0, 5], [4, 6], [5, 4]]))  # (1, 0), (−1, 1) and (0, −1) from the mean
    half = -(0.5**0.5)
    torch.testing.assert_close(words.dictionary, torch.tensor([[1, half, 0], [half, 1, half], [0, half, 1]]))


@given(st.integers(0, 999), st.integers(2, 5))
def test_a_shuffle_leaves_no_finding_its_own_text(seed, count):
    words = Vocabulary(tuple("abcdef"), torch.arange(6.0)[:, None])
    moved = words.shuffled("abcdef"[:count], seed).embeddings[:, 0]
    assert (moved != torch.arange(6)).tolist() == [True] * count + [False] * (6 - count)
    assert sorted(moved.tolist()) == list(range(6))


def test_column_titles_are_read_as_words():
    task = Task(SimpleNamespace(labels=("effusion", "rib_fracture", "TB")), ("TB",), {"TB": "Tuberculosis"})
    assert list(task.texts.values()) == ["Pleural Effusion", "rib fracture", "Tuberculosis", "No Finding"]


def test_tsne_is_an_option(quick):
    words = load_vocabulary(TEXTS, TextSettings(text_encoder=quick["text_encoder"], text_tsne=192), seed=0)
    assert words.embeddings.shape == (3, 192)
    assert words.dictionary.isfinite().all()
    assert "/" not in words.origin


def test_texts_that_the_encoder_cannot_tell_apart(quick):
    with pytest.raises(InputError, match="'肺' and '心' read the same"):
        load_vocabulary(TEXTS | {"肺": "肺", "心": "心"}, TextSettings(text_encoder=quick["text_encoder"]), seed=0)


def test_a_missing_encoder_or_extra_is_explained(quick, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Cannot load the text encoder"):
        embed(["edema"], str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        embed(["edema"], quick["text_encoder"])


def test_descriptions_as_a_spreadsheet_saves_them(tmp_path):
    path = tmp_path / "texts.csv"
    path.write_text("Our findings\r\nFinding;Description\r\neffusion;Fluid, at the base\r\nMass;\r\n;\r\n", "utf-8-sig")
    assert read_descriptions(path, ["Pleural Effusion", "Mass"]) == {"Pleural Effusion": "Fluid, at the base"}
    with pytest.raises(InputError, match="two texts for 'OEDEMA'"):
        read_descriptions({"Edema": "one", "OEDEMA": "another"}, ["Edema"])
    with pytest.raises(InputError, match=r"absent\.csv"):
        read_descriptions(tmp_path / "absent.csv", ["Edema"])
