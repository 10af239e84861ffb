"""DINO's loss, in fp32 whatever the precision of the networks."""

import torch
from torch import Tensor


def teacher_probabilities(logits: Tensor, centre: Tensor, temperature: float) -> Tensor:
    return ((logits.float() - centre) / temperature).softmax(-1)


def dino_loss(student_logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The mean cross-entropy over all pairs of a teacher view and a different student view.

    Cross-entropy is linear in both sides, so the sum over all pairs is one product of two sums; the pairs of a view
    with itself are then taken out.

    Args:
        student_logits: (views, batch, prototypes), the global views first.
        teacher: (global views, batch, prototypes), probabilities.
    """
    (views, batch, _), global_views = student_logits.shape, len(teacher)
    student = (student_logits.float() / temperature).log_softmax(-1)
    all_pairs = (teacher.sum(0) * student.sum(0)).sum()
    same_view = (teacher * student[:global_views]).sum()
    return (same_view - all_pairs) / (global_views * (views - 1) * batch)


def entropy(probabilities: Tensor) -> Tensor:
    """In nats, over the last axis."""
    return -(probabilities * probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()).sum(-1)
