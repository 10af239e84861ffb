import numpy as np
import torch
from sklearn.neighbors import KNeighborsRegressor

from hma_monai.networks.knn import knn_probabilities


def test_matches_scikit_learn():
    rng = np.random.default_rng(0)
    queries, bank, targets = rng.normal(size=(9, 6)), rng.normal(size=(70, 6)), rng.integers(2, size=(70, 3))
    oracle = KNeighborsRegressor(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    ours = knn_probabilities(torch.tensor(queries), torch.tensor(bank), torch.tensor(targets).double())
    np.testing.assert_allclose(ours, oracle.fit(bank, targets).predict(queries))


def test_ignored_labels_cast_no_vote():
    bank, targets = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]]), torch.tensor([[torch.nan], [1], [0]])
    assert knn_probabilities(bank[:1], bank, targets, k=2).item() == 1
    assert knn_probabilities(bank[:1], bank, targets, k=1).item() == 0.5
