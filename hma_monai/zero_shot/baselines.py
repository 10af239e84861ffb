"""What the method is measured against, on the same features: the peer, the controls and its own ablations."""

import numpy as np
from scipy.special import expit, logit
from torch import Tensor

from ..classifier.readout import side_by_side
from .centroids import text_weights
from .peer import fit_peer
from .trial import Sample, Trial

Methods = dict[str, list[np.ndarray]]
"""By name, the (images, seen + unseen) logits of each repeat."""
OURS, PEER, CEILING = "ML-GZSL", "ranking-loss peer", "supervised ceiling"
SEEN_MEAN, TEXT_MEAN, SHUFFLED = "mean of seen scores", "text-weighted mean", "shuffled embeddings"
SHUFFLES = 5
LOSSES = {
    "L_spec": "spec_weight",
    "L_agn": "agn_weight",
    "L_agn-spec": "agn_spec_weight",
    "Dict_Text": "dict_text_weight",
    "Dict_Spe": "dict_spe_weight",
    "ML-Syn": "synthesis_weight",
}


def with_mean_controls(seen: np.ndarray, unseen: np.ndarray, similarities: Tensor) -> Methods:
    """Our logits, and the two controls that need no training."""
    learned = ~np.isnan(seen).all(0)
    probabilities = expit(seen[:, learned].astype(np.float64))
    methods = {OURS: [np.hstack([seen, unseen])]}
    for name, closeness in ((SEEN_MEAN, 0 * similarities), (TEXT_MEAN, similarities)):
        methods[name] = [np.hstack([seen, logit(probabilities @ text_weights(closeness[:, learned]).numpy().T)])]
    return methods


def baselines(trial: Trial, test: Sample) -> Methods:
    """Ours, and all that does without labels of the unseen classes."""
    seen, learner = test.logits(trial.readout), trial.learner
    methods = with_mean_controls(seen, test.unseen_logits(trial.unseen_head.layer), trial.similarities)
    findings = [*learner.findings, *trial.unseen]
    shuffles = [trial.vocabulary.shuffled(findings, trial.seed * SHUFFLES + repeat) for repeat in range(SHUFFLES)]
    methods[SHUFFLED] = [
        np.hstack([seen, test.unseen_logits(trial.fit_unseen_head(words).layer)]) for words in shuffles
    ]
    peer = fit_peer(learner.points, learner.members, trial.vocabulary.select(learner.classes).embeddings, trial.seed)
    every = trial.vocabulary.select([*trial.seen, *trial.unseen]).embeddings
    return methods | {PEER: [peer(learner.subspace(side_by_side(test.features)), every).numpy()]}


def ceiling(trial: Trial, training: Sample, test: Sample) -> Methods:
    """A probe that is shown the unseen labels; nothing if the training images have none."""
    probe = training.with_labels(trial.unseen).probe(trial.settings, trial.seed)
    return {CEILING: [np.hstack([test.logits(trial.readout), test.logits(probe)])]} if probe.learned.any() else {}


def ablations(trial: Trial, test: Sample) -> Methods:
    """The method without each of its six losses in turn, with the other synthesis, and without the seen probes."""
    other = "wgan" if trial.settings.synthesis == "mixup" else "mixup"
    changes: dict[str, dict[str, object]] = {f"without {name}": {key: 0.0} for name, key in LOSSES.items()}
    changes[f"with {other} synthesis"] = {"synthesis": other}
    changes["without the seen probes"] = {"probe_share": 0.0}
    layers = {name: trial.fit_unseen_head(trial.vocabulary, **keys).layer for name, keys in changes.items()}
    seen = test.logits(trial.readout)
    return {name: [np.hstack([seen, test.unseen_logits(layer)])] for name, layer in layers.items()}
