import mmdet_ttaod  # noqa: F401, I001  (first, so that mmdet can be imported)

from functools import cache

import pytest
import stock
import stock_models
import tiny
import torch
from helpers import write_shapes
from hypothesis import settings

settings.register_profile('seeded', derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile('seeded')


@pytest.fixture(scope='session')
def models(tmp_path_factory):
    return tmp_path_factory.mktemp('models')


@pytest.fixture(scope='session')
def dinov2(models):
    return tiny.write_dinov2(models / 'dinov2')


@pytest.fixture(scope='session')
def owl(models, dinov2):
    """The config file of a small OWL-ViT."""
    detector = dict(pretrained=tiny.write_owlvit(models / 'owl'))
    return tiny.write_detector_file(models / 'tiny-owl.py', 'owlvit-b32', detector, dinov2, threshold=0.3)


def _write_grounded_detector(models, dinov2, base, architecture, width, threshold):
    overrides = tiny.overrides(architecture, tiny.write_bert(models / f'{base}-bert', width), layers=1)
    model = stock.build_model(architecture, overrides)
    stock.randomize_weights(model)
    torch.save(dict(state_dict=model.state_dict()), models / f'{base}.pth')
    detector = dict(checkpoint=str(models / f'{base}.pth'), overrides=overrides)
    return tiny.write_detector_file(models / f'tiny-{base}.py', base, detector, dinov2, threshold)


@pytest.fixture(scope='session')
def gdino(models, dinov2):
    return _write_grounded_detector(models, dinov2, 'mm-gdino-t', tiny.GDINO, 32, threshold=0.3)


@pytest.fixture(scope='session')
def glip(models, dinov2):
    return _write_grounded_detector(models, dinov2, 'glip-t', tiny.GLIP, 768, threshold=0.3)


@pytest.fixture(params=['owl', 'gdino', 'glip'])
def any_detector(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    """The annotation file of seven drawn images."""
    return write_shapes(tmp_path_factory.mktemp('shapes'), range(7), size=(80, 64))


@pytest.fixture(scope='session')
def stock_project(models, shapes):
    """A function from a name in `stock_models.ARCHITECTURES` to the paths of its config and checkpoint."""
    return cache(lambda name: stock_models.write_project(models / name, name, shapes))
