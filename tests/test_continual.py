"""The continual-learning baselines: their rules against values worked out by hand, and the benchmark's tables."""

import re
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch
from command_helpers import CPU_FLAGS, derive_ground_truth, fail_on_call, read_json, write_config
from helpers import SHAPES, build_detector, config, ttaod, write_shapes
from mmengine.optim import OptimWrapper
from torch import nn, tensor
from torch.testing import assert_close

from mmdet_ttaod.apis.continual_baselines import ContinualBaselines, draw_task_orders
from mmdet_ttaod.apis.editing import load_support_set
from mmdet_ttaod.apis.editing_benchmark import EditingBenchmark
from mmdet_ttaod.models.editing.continual import (
    AdamNSCL,
    ElasticWeightConsolidation,
    LoRASeries,
    compute_null_space,
)
from mmdet_ttaod.models.editing.task_file import TASK_KIND, TensorFile
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.parameters import substitute_parameters

BASELINES = ['sequential', 'ewc', 'adam-nscl', 'sd-lora', 'ewc+abme', 'sd-lora+abme']
RECIPE = dict(steps=5, lr=1e-3, view=[dict(type='ResizeView', short_side=64)])


def create_linear_detector():
    """One layer with the weight (1, 1). Its loss is half the squared error of its output."""
    net = nn.Sequential(nn.Linear(2, 1, bias=False)).requires_grad_(False)
    net[0].weight.fill_(1)
    return SimpleNamespace(
        net=net,
        show_above=0.1,
        device=torch.device('cpu'),
        use_weights=lambda weights: substitute_parameters(net, weights),
        compute_total_loss=lambda views, targets: (net(views[0]) - targets[0]).square().sum() / 2,
    )


@pytest.fixture(scope='module')
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp('tasks')
    names = dict(a=SHAPES, b=['cat', 'dog'])
    return {name: write_shapes(directory / name, range(ord(name), ord(name) + 3), names=names[name]) for name in names}


def test_ewc_penalizes_by_the_summed_fisher_information():
    detector = create_linear_detector()
    learner, zero = ElasticWeightConsolidation(detector, ['0'], strength=10), tensor([0.0])
    # The gradients are (3, 6) and (1, 0), so the Fisher information is (5, 18). The next task adds (0, 1).
    learner.add_statistics(learner.compute_statistics([tensor([1.0, 2]), tensor([1.0, 0])], 2, [zero, zero]))
    learner.add_statistics(learner.compute_statistics([tensor([0.0, 1])], 1, [zero]))
    with detector.use_weights({'0.weight': tensor([[2.0, 2.0]])}):  # the weights so far
        model = learner.build_model()
    model.copies[0].data += tensor([1.0, -2.0])
    assert model([torch.zeros(2)], [zero]).item() == 10 / 2 * (5 * 1 + 19 * 4)


@pytest.mark.parametrize(('eigenvalues', 'expected'), [([2, 20, 21], [1, 1, 0]), ([0, 0.9, 2999.1], [1, 1, 0])])
def test_null_space_keeps_eigenvalues_up_to_ten_times_the_floored_smallest(eigenvalues, expected):
    basis = compute_null_space(tensor(eigenvalues).diag(), eigenvalue_ratio=10, floor=1e-4)
    assert_close(basis @ basis.T, tensor(expected).float().diag())


def test_adam_nscl_projects_the_step_and_not_the_gradient():
    learner = AdamNSCL(create_linear_detector(), ['0'], eigenvalue_ratio=10, floor=1e-4)
    learner.add_statistics({'0.weight': tensor([[1.0, 2], [2, 4]])})  # the input (1, 2), whose null space is (2, -1)
    model = learner.build_model()
    model.copies[0].grad = tensor([[3.0, 1.0]])
    model.step_optimizer(OptimWrapper(torch.optim.Adam(model.parameters(), lr=0.5)))
    # Adam's first step is -0.5 * (1, 1), and its projection is -0.1 * (2, -1).
    assert_close(model.copies[0].data, tensor([[0.8, 1.1]]))


def test_sd_lora_normalizes_and_freezes_earlier_directions():
    series = LoRASeries('qkv', torch.zeros(3, 2), rows=range(2, 3))
    series.add_term(rank=1, magnitude=0.8)
    assert not series.compute_change().any()
    series.ups[0].data, series.downs[0].data = tensor([[2.0]]), tensor([[3.0, 4.0]])
    assert_close(series.compute_change(), tensor([[0, 0], [0, 0], [4.8, 6.4]]))
    series.add_term(rank=1, magnitude=0.8)
    series.ups[1].data, series.downs[1].data = tensor([[1.0]]), tensor([[1.0, 0.0]])
    assert_close(series.compute_change()[2], 0.8 * tensor([0.6, 0.8]) + 0.8 * tensor([1.0, 0.0]))
    trained = {name for name, value in series.named_parameters() if value.requires_grad}
    assert trained == {'ups.1', 'downs.1', 'magnitudes.0', 'magnitudes.1'}


def test_task_orders_are_distinct_and_start_with_the_given_one():
    orders = draw_task_orders('abc', 10, seed=0)
    assert len(set(orders)) == len(orders) == 6 and orders[0] == ('a', 'b', 'c')
    assert draw_task_orders('abc', 3, seed=0) == orders[:3]


def test_baselines_change_only_their_own_weights(any_detector, datasets, tmp_path):
    cfg = config('abme/own_data.py', detector=any_detector, finetune=dict(RECIPE, steps=1), shots=1)
    cfg.merge_from_dict(dict(retain=str(datasets['a'].parent), max_retained=1, retain_classes=['cat']))
    detector = build_detector(any_detector, show_above=0.01)
    detector._training_layers = []  # Drop-path would leave some layers without a gradient.
    baselines, base = ContinualBaselines(cfg, detector), {k: v.clone() for k, v in detector.net.named_parameters()}
    tasks = {name: load_support_set(cfg, dict(path=str(path))) for name, path in datasets.items()}
    for name in ('ewc', 'adam-nscl', 'sd-lora'):
        weights = baselines.learn_tasks(name, tasks, 0, tmp_path / name)
        changes = {key: weight - base[key] for key, weight in weights.items()}
        assert all(change.isfinite().all() for change in changes.values())
        if name == 'sd-lora':
            assert not [key for key, change in changes.items() if 'k_proj' in key or not change.any()]
            assert not any(change.chunk(3)[1].any() for key, change in changes.items() if re.search('qkv|in_proj', key))
        else:
            assert list(changes) == [f'{layer}.weight' for layer in detector.get_ffn_outputs()]
            assert any(change.any() for change in changes.values())
    assert_close(dict(detector.net.named_parameters()), base, atol=0, rtol=0)


def test_later_tasks_start_from_earlier_ones_and_ewc_keeps_them_closer(owl, datasets, tmp_path):
    recipe = dict(RECIPE, steps=10, lr=1e-3, full_lr_images=dict(vision_model=1))
    cfg = config('abme/own_data.py', detector=owl, finetune=recipe, retain=str(datasets['a'].parent))
    cfg.retain_classes, cfg.continual.ewc.strength = ['cat'], 1e6
    detector = build_detector(owl)
    baselines = ContinualBaselines(cfg, detector)
    tasks = {name: load_support_set(cfg, dict(path=str(path))) for name, path in datasets.items()}

    def learn_weights(name, order):
        weights = baselines.learn_tasks(name, {task: tasks[task] for task in order}, 0, tmp_path)
        return torch.cat([weight.flatten() for weight in weights.values()])

    first, both = ({name: learn_weights(name, order) for name in ('sequential', 'ewc')} for order in ('a', 'ab'))
    assert not torch.equal(both['sequential'], learn_weights('sequential', 'b'))
    assert 0 < (both['ewc'] - first['ewc']).norm() < 0.7 * (both['sequential'] - first['sequential']).norm()


def test_stacked_merge_gets_a_task_for_each_stage_and_keeps_the_final_lora(owl, datasets, tmp_path):
    cfg, detector = config('abme/own_data.py', detector=owl, finetune=RECIPE), build_detector(owl)
    baselines, name = ContinualBaselines(cfg, detector), f'{next(iter(detector.get_ffn_outputs()))}.weight'
    tasks = {task: load_support_set(cfg, dict(path=str(path))) for task, path in datasets.items()}
    first = baselines.learn_tasks('sd-lora', dict(a=tasks['a']), 0, tmp_path / 'first', lambda files: {})
    both = baselines.learn_tasks('sd-lora', tasks, 0, tmp_path, lambda files: {name: files})
    task = TensorFile(both[name][0], TASK_KIND)
    assert [file.stem for file in both[name]] == ['a', 'b'] and task.get('change', name).any()
    assert_close(task.get('change', name), first[name] - detector.net.get_parameter(name))
    lora_names = both.keys() - task.get_weight_names()
    assert len(lora_names) == 2 * 4 and not any(torch.equal(both[key], first[key]) for key in lora_names)


def write_benchmark(directory, owl, datasets, **fields):
    """Returns the command."""
    tasks = {name: dict(train=dict(path=str(path)), test=dict(path=str(path))) for name, path in datasets.items()}
    fields |= dict(tasks=tasks, finetune=RECIPE, retain_classes=['cat'], test_dataloader=dict(num_workers=0))
    file = write_config(directory / 'tasks.py', 'abme/own_data.py', **fields)
    generic = write_shapes(directory / 'generic', range(2)).parent
    flags = ('--old-data', datasets['a'], '--retain', generic, '--shots', 1, '--solver', 'abme')
    return 'abme', 'benchmark', file, '--detector', owl, *CPU_FLAGS, *flags, '--work-dir', directory / 'run'


def test_benchmark_scores_baselines_over_orders_and_resumes(owl, datasets, tmp_path, capsys, monkeypatch):
    datasets = {name: derive_ground_truth(tmp_path / name, owl, path) for name, path in datasets.items()}
    published = dict(config('abme/cdfsod.py').to_dict()['published'], tasks=list(datasets))
    command = (*write_benchmark(tmp_path, owl, datasets, published=published), '--baselines', *BASELINES)
    calls = fail_on_call(monkeypatch, ContinualBaselines, 'learn_tasks', None, None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        # after the 3 + 2 + 3 scores of the base, the tasks and the solver, and the first of a baseline
        fail_on_call(patch, EditingBenchmark, '_compute_score', 10, KeyboardInterrupt())
        ttaod(*command)
    assert len(calls) == 1
    capsys.readouterr()
    ttaod(*command, '--resume')
    assert len(calls) == 2 * len(BASELINES) and not (tmp_path / 'run/progress').exists()
    output, results = capsys.readouterr().out, read_json(tmp_path / 'run/results.json')
    (run,) = results['runs']
    table, changes = output.split('change from the base')
    for label in BASELINES:
        assert [entry['order'] for entry in run['baselines'][label]] == [['a', 'b'], ['b', 'a']]
        scores = [entry['scores']['a'] for entry in run['baselines'][label]]
        assert re.search(rf'(?m)^ *{re.escape(label)} +{fmean(scores):.1f} ± {stdev(scores):.1f} ', table)
        assert re.search(rf'(?m)^ *{re.escape(label)} +{fmean(scores) - results["base"]["a"]:.1f} ', changes)
    assert len({str(by_order) for by_order in run['baselines'].values()}) == len(BASELINES)
    assert re.search(r'sd-lora \(published, Grounding DINO\) +19.8 +52.5 +87.9 +90.0', table)
    ttaod(*command, '--resume')
    assert len(calls) == 2 * len(BASELINES) and capsys.readouterr().out == output


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (('--baselines', 'lora'), "Did you mean 'sd-lora'"),
        (('--baselines', 'ewc+ours'), "Unknown solver 'ours'"),
        (('--orders', 0), 'orders must be >= 1'),
        (('--baselines', 'ewc', '--cfg-options', 'continual.ewc.strenght=1'), "Did you mean 'strength'"),
    ],
)
def test_invalid_baseline_settings_raise_before_scoring(owl, datasets, flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ttaod(*write_benchmark(tmp_path, owl, datasets), *flags)
    assert not (tmp_path / 'run/scores').exists()
