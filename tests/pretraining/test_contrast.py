"""The contrastive term of the small_data recipe, and the positions' own learning rate."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hma_monai import InputError, load_backbone
from hma_monai.pretraining.contrast import Contrast, ContrastSettings, contrastive_loss


def test_a_hand_worked_case():
    """Two images at right angles, whose views agree: each picks between cosines of 1 and 0."""
    points = 3 * torch.eye(2).expand(3, 1, 2, 2)
    assert contrastive_loss(points, 0.5).item() == pytest.approx(math.log(1 + math.exp(-2)))


@pytest.mark.parametrize("views", [2, 5])
def test_loss_and_gradient_match_a_loop_over_groups_and_pairs_of_views(views):
    torch.manual_seed(0)
    contrast, features = Contrast(6, 10, 4, group_size=3, temperature=0.3), torch.randn(views, 9, 6, requires_grad=True)
    norm = nn.BatchNorm1d(10, affine=False)
    head = nn.Sequential(contrast.hidden[0], norm, nn.GELU(), contrast.hidden[1], norm, nn.GELU(), contrast.output)
    losses = []
    for group, view, other in product(features.split(3, dim=1), range(views), range(2)):
        if view != other:
            cosines = F.cosine_similarity(head(group[view])[:, None], head(group[other])[None], dim=-1)
            losses.append(F.cross_entropy(cosines / 0.3, torch.arange(3)))
    ours, plain = contrast(features), torch.stack(losses).mean()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in (ours, plain)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("batch_size", "expected"), [(64, 16), (24, 12), (7, 7), (29, 29), (40, 10)])
def test_groups_are_equal_and_near_the_size_asked_for(batch_size, expected):
    assert ContrastSettings(contrast_weight=1, contrast_group=16).group_size(batch_size) == expected
    assert ContrastSettings().group_size(batch_size) == 1


def test_a_batch_that_has_no_equal_groups_is_refused():
    with pytest.raises(InputError, match="--batch_size 32"):
        ContrastSettings(contrast_weight=1, contrast_group=16).group_size(34)


def test_the_term_is_learned_and_neither_micro_batches_nor_a_pause_change_it(pretrain, reference, tmp_path):
    keys = {"contrast_weight": 5, "contrast_group": 8, "position_rate_factor": 10, "learning_rate": 0.002}
    whole = pretrain(**keys)
    assert whole.log[-1]["contrast_loss"] < whole.log[0]["contrast_loss"]
    assert "contrast_loss" not in reference.log[0]
    pretrain(**keys, micro_batch_size=5).assert_equals(whole, tolerance=5e-4)
    pretrain(tmp_path, **keys, max_steps=2)
    pretrain(tmp_path, **keys).assert_equals(whole)
    assert load_backbone(tmp_path / "checkpoint.pt").network.state_dict().keys() == whole.weights.keys()


def test_positions_learn_faster_by_their_factor_and_decay_as_before(pretrain):
    """Adam's first step moves each value by the rate, whatever its gradient."""
    keys = {"warmup_epochs": 0, "weight_decay": [0.5, 0.5], "learning_rate": 0.08, "position_rate_factor": 7}
    start, after = (pretrain(**keys, max_steps=steps).checkpoint["student"] for steps in (0, 1))
    for name, rate in (("backbone.pos_embed", 0.07), ("backbone.cls_token", 0.01)):
        moved = after[name] - start[name] * (1 - 0.01 * 0.5)
        assert moved.abs().median().item() == pytest.approx(rate, rel=1e-3)
