"""Full-size Grounding DINO and GLIP, from checkpoints that stock mmdet saved, on real downscaled photos."""

import pytest
import weights
from helpers import config, get_real_data, run_test, ttaod
from mmdet.registry import MODELS

from mmdet_ttaod.datasets.vocabulary import Vocabulary
from mmdet_ttaod.engine.config import resolve_detector_config
from mmdet_ttaod.utils.storage import open_tensors

SMALL_VIEW = "[dict(type='ResizeView', short_side=192, long_side=256)]"


@pytest.fixture(scope='module')
def voc():
    return get_real_data('voc100/gts/pascalvoc_format')


def write_small_config(path, base, *lines):
    resize = 'model = dict(detector=dict(resize=dict(short_side=192, long_side=256)))'
    path.write_text('\n'.join([f"_base_ = [__import__('mmdet_ttaod').config_path({base!r})]", resize, *lines]))
    return path


def test_prompt_sizes_and_edited_layer_count_equal_the_papers(voc):
    cfg = config('ttaod/pascal_c.py', load_from=str(weights.get_checkpoint()))
    detector = MODELS.build(resolve_detector_config(cfg))
    detector.set_classes(Vocabulary.from_names(cfg.data.known_classes).texts)
    assert (10 * sum(detector.visual_prompt_widths), detector.text_prompt_shape.numel()) == (44_160, 39_168)
    assert len(detector.get_ffn_outputs()) == 12 + 6 + 6 + 6 + 12


def test_pascal_c_takes_steps_and_fills_the_memory(voc, tmp_path):
    path = write_small_config(
        tmp_path / 'small.py',
        'ttaod/pascal_c.py',
        f'load_from = {str(weights.get_checkpoint())!r}',
        f'model.update(pseudo_labels=dict(weak_view={SMALL_VIEW}, threshold=0.2), objective=dict(strong_view={SMALL_VIEW}))',
        "model.update(memory=dict(capacity=1, encoder=dict(pretrained='facebook/dinov2-small')), enhancement=dict(max_boxes=2))",
    )
    results = run_test(
        tmp_path / 'run', 'mm-gdino-t', voc, '--corruption', 'fog', '--limit', 4, '--batch-size', 2, config=path
    )
    adaptation = results['domains']['fog']['adaptation']
    assert adaptation['steps'] == 2 and adaptation['remembered'] > 0


@pytest.mark.parametrize('name', ['mm-gdino-t', 'glip-t'])
def test_learn_merge_and_test(voc, tmp_path, name):
    path = write_small_config(
        tmp_path / 'small.py', 'abme/own_data.py', f'finetune = dict(steps=1, batch_size=1, view={SMALL_VIEW})'
    )
    data = ('--data', get_real_data('pothole'), '--split', 'test')
    ttaod(
        'abme',
        'learn',
        *data,
        '--shots',
        1,
        '--out',
        tmp_path / 'task',
        '--config',
        path,
        '--detector',
        name,
        '--checkpoint',
        weights.get_checkpoint(name),
    )
    ttaod('abme', 'merge', tmp_path / 'task', '--out', tmp_path / 'merged.safetensors')
    ttaod('test', path, tmp_path / 'merged.safetensors', *data, '--limit', 1, '--work-dir', tmp_path / 'run')
    assert f'"detector": "{name}"' in (tmp_path / 'run/results.json').read_text()
    with open_tensors(tmp_path / 'task') as task:
        assert task.get_tensor('change/backbone.stages.0.blocks.0.ffn.layers.1.weight').any()
