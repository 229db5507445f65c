import torch
import torch.nn.functional as F

from fedglad.training.logistic import WEIGHT_DECAY, logistic_head

LABELS = torch.arange(30) % 3
FEATURES = torch.randn(30, 5, generator=torch.Generator().manual_seed(0)) + F.one_hot(LABELS, 5)


def test_the_head_is_where_the_penalised_loss_has_no_slope():
    weight, bias = logistic_head(FEATURES, LABELS, 3)
    centred = FEATURES - FEATURES.mean(0)
    scale = centred.norm(dim=1).mean()
    errors = (F.linear(FEATURES, weight, bias).softmax(1) - F.one_hot(LABELS)) / 30
    assert (errors.T @ centred / scale + WEIGHT_DECAY * weight * scale).abs().max() < 1e-4
    assert errors.sum(0).abs().max() < 1e-4


def test_neither_the_features_units_nor_the_kind_of_labels_matter():
    moved = 100 * FEATURES + 7
    with torch.no_grad():
        soft = F.linear(moved, *logistic_head(moved, F.one_hot(LABELS).float(), 3))
    hard = F.linear(FEATURES, *logistic_head(FEATURES, LABELS, 3))
    torch.testing.assert_close(soft.softmax(1), hard.softmax(1), atol=2e-3, rtol=0)


def test_one_example_predicts_its_class():
    assert F.linear(FEATURES[1], *logistic_head(FEATURES[1:2], LABELS[1:2], 3)).argmax() == 1
