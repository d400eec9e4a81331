"""Files stored by version 0.1 (see released/generate.py) open completely, and give that version's results."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import SHAPES, ttaod
from safetensors.torch import load_file
from test_report import read_cells
from torch.testing import assert_close

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.apis import editing
from mmdet_ttaod.models.components.memory.enhancement import MemoryEnhancement

RELEASED = Path(__file__).with_name('released')
EXPECTED = json.loads((RELEASED / 'expected.json').read_text())
OPTIONS = dict(detector='small-owl.py', device='cpu', precision='fp32')
MERGE_OPTIONS = dict(OPTIONS, retain='shapes/images', retain_classes=SHAPES)
IMAGES = [f'shapes/images/{index:05d}.png' for index in range(4)]
LATER_COMPONENTS = dict.fromkeys(['clustering', 'tiling', 'containment', 'rescoring', 'normalization'])
TASKS = ['first.task', 'second.task']


@pytest.fixture(autouse=True)
def change_to_copy_of_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / 'released'))


def convert_enhanced_scores(scores):
    """Version 0.1 reported an enhanced score s above 0.5 as 1 - 0.25 / s."""
    return MemoryEnhancement(alpha=1.0).compress_scores(torch.where(scores > 0.5, 0.25 / (1 - scores), scores))


def assert_predictions_equal(detector, expected):
    assert expected != EXPECTED['frozen']
    for sample, rows in zip(detector(['noisy.png', IMAGES[1]], learn=False), torch.tensor(expected), strict=True):
        scores = convert_enhanced_scores(rows[:, 4]) if 'enhancement' in detector.adapter.components else rows[:, 4]
        assert_close(sample.pred_instances.scores, scores, atol=1e-4, rtol=0)
        assert_close(sample.pred_instances.bboxes, rows[:, :4], atol=1e-2, rtol=0)
        assert sample.pred_instances.labels.tolist() == rows[:, 5].tolist()


@pytest.mark.parametrize('method', ['auto', 'ttaod', 'ttaod-skip', 'tent', 'mean-teacher'])
def test_state_loads_completely_and_adaptation_continues(method):
    detector = AdaptiveDetector(SHAPES, method=method, model=EXPECTED[method]['model'] | LATER_COMPONENTS, **OPTIONS)
    detector.load(f'{method}.state')
    assert_predictions_equal(detector, EXPECTED[method]['loaded'])
    detector.save('migrated.state')
    migrated = list(load_file('migrated.state').values())
    for name, tensor in load_file(f'{method}.state').items():
        assert any(torch.equal(tensor, other) for other in migrated if other.dtype == tensor.dtype), name
    detector.reset()
    detector.load('migrated.state')
    detector(IMAGES)
    assert_predictions_equal(detector, EXPECTED[method]['continued'])


def test_auto_state_loads_into_the_current_method():
    detector = AdaptiveDetector(SHAPES, method='auto', **OPTIONS)
    detector.load('auto.state')
    assert max(record.images for record in detector.adapter.components.correction.records.values()) == 20
    detector('noisy.png')
    assert any(note.startswith('Applied') and 'to 1 of 1' in note for note in detector.summary()['notes'])


@pytest.mark.parametrize('inputs', [TASKS, ['both.total']], ids=['tasks', 'total'])
def test_tasks_and_total_merge_to_the_released_checkpoint(inputs):
    tasks = editing.merge(inputs, 'new.safetensors', **MERGE_OPTIONS)
    assert [(task['name'], sorted(task['classes'])) for task in tasks] == [('first', SHAPES), ('second', SHAPES)]
    assert_close(load_file('new.safetensors'), load_file('merged.safetensors'), atol=1e-4, rtol=0)


def test_relearned_task_can_be_removed_from_a_released_total():
    editing.learn('shapes/shapes.json', 'first.task', 1, seed=5, overwrite=True, **OPTIONS)
    assert [task['name'] for task in editing.remove('both.total', ['first.task'])] == ['second']
    editing.merge(['both.total'], 'total.safetensors', **MERGE_OPTIONS)
    editing.merge(['second.task'], 'task.safetensors', **MERGE_OPTIONS)
    assert_close(load_file('total.safetensors'), load_file('task.safetensors'), atol=1e-6, rtol=0)


@pytest.mark.parametrize('name', ['merged.safetensors', 'merged.pth'])
def test_merged_checkpoint_loads_and_can_be_overwritten(name):
    assert_predictions_equal(AdaptiveDetector(SHAPES, method='frozen', checkpoint=name, **OPTIONS), EXPECTED['merged'])
    editing.merge(TASKS[:1], name, 'average', overwrite=True, **OPTIONS)
    assert Path(name).read_bytes() != (RELEASED / name).read_bytes()


def test_results_directory_gives_the_released_report():
    ttaod('report', 'results')
    cells = read_cells(Path('results'))
    assert cells == read_cells(RELEASED / 'results') and cells['Gain over frozen, COCO mAP', 'tent', 'clean'] < -1
    assert 'data:image/jpeg' in Path('results/report.html').read_text(encoding='utf-8')
