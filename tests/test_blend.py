import pytest
import torch
import torch.nn.functional as F

from clip_voso.detect.blend import blended_head, choose_blend, extend_blend
from clip_voso.detect.statistics import ClassStatistics


def task(classes, shots):
    """Features around class centres, their labels, the centres, and directions that mean nothing."""
    torch.manual_seed(0)
    centres, nonsense = F.normalize(torch.randn(2, classes, 64), dim=-1)
    labels = torch.arange(classes).repeat(shots)[torch.randperm(classes * shots)]
    return F.normalize(centres[labels] + 0.1 * torch.randn(len(labels), 64), dim=-1), labels, centres, nonsense


@pytest.mark.parametrize(("classes", "shots"), [(2, 1), (2, 16), (200, 1), (200, 2), (20, 16)])
def test_names_that_fit_are_trusted(classes, shots):
    features, labels, centres, _ = task(classes, shots)
    assert choose_blend([(features, labels)], 20 * centres)["name_trust"] > 0.9


@pytest.mark.parametrize(("classes", "shots"), [(200, 1), (20, 16)])
def test_meaningless_names_give_way_to_the_images(classes, shots):
    features, labels, centres, nonsense = task(classes, shots)
    state = ClassStatistics.of(features, labels, classes).to_state() | choose_blend([(features, labels)], 20 * nonsense)
    head = blended_head(state | {"scale": torch.tensor(20.0), "class_embeddings": nonsense})
    assert state["name_trust"] < 0.1
    assert head(centres).argmax(dim=1).eq(torch.arange(classes)).float().mean() > 0.95


def test_a_new_class_with_a_meaningless_name_holds_its_own():
    features, labels, centres, nonsense = task(6, 20)
    state = ClassStatistics.of(features, labels, 6).to_state()
    state |= {"scale": torch.tensor(30.0), "class_embeddings": torch.cat([centres[:5], nonsense[5:]])}
    assert blended_head(state | extend_blend(state, known=5))(features).argmax(dim=1).equal(labels)


def test_new_images_do_not_outscore_old_classes_that_have_names_alone():
    features, labels, centres, _ = task(6, 20)
    new = labels >= 4
    state = ClassStatistics.of(features[new], labels[new], 6).to_state()
    state |= {"scale": torch.tensor(5.0), "class_embeddings": centres}
    guesses = blended_head(state | extend_blend(state, known=4))(features).argmax(dim=1)
    assert guesses.eq(labels).float().mean() > 0.95
