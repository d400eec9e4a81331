"""Learning, merging, adding and removing tasks."""

import json
import multiprocessing
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import stock
import tiny
import torch
from helpers import SHAPES, build_detector, config, predictions, run_test, ttaod, write_shapes
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.apis import editing
from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.datasets.images import read_image
from mmdet_ttaod.datasets.photos import load_bundled_photos, load_bundled_photos_within
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.engine.finetuning import fine_tune
from mmdet_ttaod.models.editing import statistics
from mmdet_ttaod.models.editing.shots import get_targets, sample_shots
from mmdet_ttaod.models.editing.task_file import ARCHIVE_DIRECTORY, TASK_KIND, TensorFile
from mmdet_ttaod.utils.errors import InputError

CPU = dict(device='cpu', precision='fp32')
PLAIN_TRAINING = dict(zoom=None, shrinkage=0, min_statistics_views=0, warmup_steps=0, batch_size=2, loss='detector')
RECIPE = dict(PLAIN_TRAINING, steps=3, lr=1e-2, view=[dict(type='ResizeView', short_side=64)])
NAMES = (['cat', 'dog'], SHAPES, ['traffic light', 'disc'])


def learn_task(detector, data, out, shots=2, **fields):
    editing.learn(data, out, shots, detector=detector, **CPU, **{'finetune': RECIPE, **fields})
    return out


def merge_tasks(detector, tasks, directory, solver=None, **fields):
    editing.merge(tasks, directory / 'merged.safetensors', solver, detector=detector, overwrite=True, **CPU, **fields)
    return {name: weight.clone() for name, weight in load_file(directory / 'merged.safetensors').items()}


@pytest.fixture(scope='module')
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp('datasets')
    return [
        write_shapes(directory / str(i), range(10 * i, 10 * i + count), names=NAMES[i])
        for i, count in enumerate((4, 1, 3))
    ]


@pytest.fixture(scope='module')
def tasks(gdino, datasets):
    """Three tasks, one of them a single image. The random model has ReLU units that are never active."""
    return [
        learn_task(gdino, data, data.parent / f'task{index}.safetensors', None) for index, data in enumerate(datasets)
    ]


def collect_keys(detector, data, changes):
    """Each layer's stacked inputs, from plain forward hooks on a model that really has the task's weights."""
    keys = {name: [] for name in changes}
    for name, change in changes.items():
        detector.net.get_parameter(name).add_(change)
        layer = detector.net.get_submodule(name.removesuffix('.weight'))
        layer.register_forward_pre_hook(lambda _, x, name=name: keys[name].append(x[0].flatten(0, -2).double()))
    for image in data.images:
        detector.set_classes(['z'])
        detector.set_classes(list(data.categories))
        detector([View([detector.resize])(read_image(*image.file))])
    return {name: torch.cat(parts) for name, parts in keys.items()}


@pytest.mark.parametrize(('solver', 'ridge'), [('abme', None), ('ridge', 3.0), ('auto', None)])
def test_solution_equals_least_squares(gdino, datasets, tasks, tmp_path, solver, ridge):
    base, rows, inactive_count = build_detector(gdino).net.state_dict(), {}, 0
    for task, path in zip(tasks, datasets, strict=True):
        file, data = TensorFile(task, TASK_KIND), read_labelled(path)
        changes = {name: file.get('change', name) for name in file.get_weight_names()}
        for name, keys in collect_keys(build_detector(gdino), data, changes).items():
            keys = keys * (20 / len(data.images) if solver == 'auto' else 1) ** 0.5
            rows.setdefault(name, []).append((keys, keys @ (base[name] + changes[name]).double().T))
    retain = {}
    if solver == 'auto':
        retain = dict(
            retain=str(datasets[0].parent / 'images'), retain_classes=list(read_labelled(datasets[0]).categories)
        )
        retained = collect_keys(build_detector(gdino), read_labelled(datasets[0]), {name: 0 for name in rows})
    merged = merge_tasks(gdino, tasks, tmp_path, solver, ridge=ridge, **retain)
    assert len(rows) == 8 + 3 + 2
    for name, pairs in rows.items():
        balance = sum(keys.square().sum(0).sqrt() for keys, _ in pairs)
        inactive_count += (balance == 0).sum()
        balance = balance.clamp_min(0.1 * balance.mean()) if solver == 'auto' else balance
        regularizers = [
            torch.diag((balance.clamp_min(1e-6) if ridge is None else torch.full_like(balance, ridge)).sqrt())
        ]
        regularizers += [retained[name] * (20 / 4) ** 0.5] if retain else []
        stacked = [*pairs, *((regularizer, regularizer @ base[name].double().T) for regularizer in regularizers)]
        expected = torch.linalg.lstsq(*map(torch.cat, zip(*stacked, strict=True)), driver='gelsd').solution.T
        change = (expected - base[name]).abs().max().item()
        assert change > 1e-4
        assert_close(merged[name].double(), expected, atol=1e-3 * change, rtol=0)  # Keys and statistics are fp32.
    assert inactive_count > 0
    assert_close(
        *({name: state[name] for name in base if name not in rows} for state in (merged, base)), atol=0, rtol=0
    )


@pytest.mark.parametrize('solver', ['auto', 'abme', 'average'])
def test_merge_is_order_independent_and_remove_inverts_add(gdino, tasks, tmp_path, solver):
    all_three, two = merge_tasks(gdino, tasks, tmp_path, solver), merge_tasks(gdino, tasks[:2], tmp_path, solver)
    for order in (tasks[::-1], [tasks[1], tasks[2], tasks[0]]):
        total, sizes = tmp_path / f'total{"".join(task.stem for task in order)}', []
        for task in order:
            editing.add(total, [task], solver)
            sizes.append(total.stat().st_size)
        assert_close(merge_tasks(gdino, [total], tmp_path), all_three, atol=1e-6, rtol=0)
        assert sizes[-1] - sizes[0] < 1000  # only the list of names grows
    assert [task['name'] for task in editing.remove(total, tasks[2:])] == [
        task.stem for task in order if task != tasks[2]
    ]
    assert_close(merge_tasks(gdino, [total], tmp_path), two, atol=1e-6, rtol=0)
    editing.remove(total, tasks[:2])
    assert_close(merge_tasks(gdino, [total], tmp_path), dict(build_detector(gdino).net.state_dict()), atol=0, rtol=0)


def test_auto_retains_the_bundled_photos_by_default(gdino, tasks, tmp_path):
    for index, photo in enumerate(load_bundled_photos()):
        Image.fromarray(photo).save(tmp_path / f'{index}.png')
    default = merge_tasks(gdino, tasks, tmp_path)
    assert_close(default, merge_tasks(gdino, tasks, tmp_path, retain=sorted(tmp_path.glob('*.png'))), atol=0, rtol=0)
    assert any(
        not torch.equal(default[name], weight)
        for name, weight in merge_tasks(gdino, tasks, tmp_path, retention=0).items()
    )


@pytest.mark.parametrize(('pixels', 'count'), [(1, 1), (2 * 64**2, 2), (10**6, 5)])
def test_bundled_photos_respect_the_pixel_limit(pixels, count):
    assert len(load_bundled_photos_within(pixels, View(RECIPE['view']))) == count


@pytest.mark.parametrize('solver', ['auto', 'abme'])
def test_tasks_with_different_layers_can_be_added_and_removed(gdino, datasets, tasks, tmp_path, solver):
    narrow = learn_task(gdino, datasets[1], tmp_path / 'narrow', finetune=dict(RECIPE, layers='^decoder'))
    editing.add(tmp_path / 'total', [narrow, *tasks], solver)
    mixed, wide = merge_tasks(gdino, [tmp_path / 'total'], tmp_path), merge_tasks(gdino, tasks, tmp_path, solver)
    changed = [name for name in wide if not torch.allclose(mixed[name], wide[name], atol=1e-6, rtol=0)]
    assert changed == ['decoder.layers.0.ffn.layers.1.weight']
    editing.remove(tmp_path / 'total', tasks)
    assert_close(
        merge_tasks(gdino, [tmp_path / 'total'], tmp_path),
        merge_tasks(gdino, [narrow], tmp_path, solver),
        atol=1e-6,
        rtol=0,
    )


def test_invalid_input_raises_and_leaves_the_total_unchanged(gdino, owl, datasets, tasks, tmp_path):
    total, other_base_task = tmp_path / 'total', learn_task(owl, datasets[1], tmp_path / 'owl.safetensors')
    editing.add(total, tasks[:1])
    (tmp_path / 'cut').write_bytes(tasks[1].read_bytes()[:-9])
    before = total.read_bytes()
    for action, cause in (
        (lambda: editing.add(total, tasks[::-1]), 'task0.*is there already'),
        (lambda: editing.remove(total, tasks[:2]), 'task1.*is not in'),
        (lambda: editing.add(total, [other_base_task]), 'owl.safetensors belongs to another base model'),
        (lambda: editing.add(total, [tmp_path / 'cut']), 'cut is cut short'),
        (lambda: editing.add(tasks[1], tasks[:1]), 'holds a task, not a total'),
        (lambda: merge_tasks(gdino, [total], tmp_path, 'abme'), 'sums of the auto solver'),
        (lambda: merge_tasks(owl, tasks, tmp_path), 'another base model'),
        (lambda: merge_tasks(None, tasks, tmp_path), 'Name its config with --detector'),
        (lambda: merge_tasks(gdino, tasks, tmp_path, 'ridge'), '--lambda'),
        (lambda: learn_task(gdino, datasets[0], tasks[0]), 'exists'),
        (lambda: learn_task(gdino, datasets[0], tmp_path / 'new', finetune=dict(layers='nothing')), 'matches no FFN'),
    ):
        with pytest.raises(InputError, match=cause):
            action()
    assert total.read_bytes() == before


def test_concurrent_and_interrupted_writes_keep_every_task(tasks, tmp_path, monkeypatch):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: editing.add(tmp_path / 'total', [task]), tasks))

    def interrupt_write(tensors, path, metadata):
        path.write_bytes(b'half')
        raise KeyboardInterrupt

    monkeypatch.setattr('safetensors.torch.save_file', interrupt_write)
    with pytest.raises(KeyboardInterrupt):
        editing.remove(tmp_path / 'total', tasks[:1])
    assert sorted(task['name'] for task in editing.list_tasks(tmp_path / 'total')) == ['task0', 'task1', 'task2']


@pytest.mark.parametrize('solver', ['abme', 'average'])
def test_relearned_task_replaces_its_earlier_version_and_can_be_removed(owl, datasets, tmp_path, solver):
    task, total, copy = tmp_path / 'a/task', tmp_path / 'total', tmp_path / 'copy'
    namesake = learn_task(owl, datasets[1], tmp_path / 'b/task')
    editing.add(total, [learn_task(owl, datasets[0], task), namesake], solver)
    shutil.copy(total, copy)
    before = merge_tasks(owl, [total], tmp_path)
    for seed in (1, 2, 2):
        learn_task(owl, datasets[0], task, seed=seed, overwrite=True)
    expected = merge_tasks(owl, [task, namesake], tmp_path, solver)
    assert max((expected[name] - before[name]).abs().max() for name in before) > 1e-3
    assert_close(merge_tasks(owl, [total, task], tmp_path), expected, atol=1e-6, rtol=0)
    assert editing.add(total, [task]) == editing.list_tasks(namesake) + editing.list_tasks(task)
    assert_close(merge_tasks(owl, [total], tmp_path), expected, atol=1e-6, rtol=0)

    archive = task.parent / ARCHIVE_DIRECTORY
    archive.rename(tmp_path / 'moved')
    with pytest.raises(InputError, match='earlier version of .* is missing'):
        editing.remove(copy, [task])
    (tmp_path / 'moved').rename(archive)
    assert editing.remove(copy, [task]) == editing.list_tasks(namesake)
    assert_close(merge_tasks(owl, [copy], tmp_path), merge_tasks(owl, [namesake], tmp_path, solver), atol=1e-6, rtol=0)


@pytest.mark.parametrize('name', ['notes.safetensors', 'weights.safetensors', 'weights.pth'])
def test_overwrite_keeps_files_of_other_programs(gdino, datasets, tasks, tmp_path, name):
    (tmp_path / 'notes.safetensors').write_text('notes')
    save_file(dict(weight=torch.ones(2)), tmp_path / 'weights.safetensors')
    torch.save(dict(meta=dict(epoch=1), state_dict=dict(weight=torch.ones(2))), tmp_path / 'weights.pth')
    with pytest.raises(InputError, match=f'{name} exists and was not written by this command'):
        editing.merge(tasks, tmp_path / name, detector=gdino, overwrite=True)
    with pytest.raises(InputError, match=f'{name} exists and was not written by this command'):
        learn_task(gdino, datasets[0], tmp_path / name, overwrite=True)


def test_fine_tune_minimizes_a_custom_loss_on_any_dataset(owl, tmp_path):
    detector, cfg = build_detector(owl), config('abme/own_data.py', detector=owl, finetune=dict(RECIPE, steps=5))
    layer, view = next(iter(detector.get_ffn_outputs())), torch.zeros(3, 64, 64, dtype=torch.uint8)
    original = detector.net.get_submodule(layer).weight.clone()

    def compute_loss(views, targets):
        return (detector.net.get_submodule(layer).weight - targets[0]).square().sum()

    weights = fine_tune(detector, [layer], [(view, 5.0)] * 8, editing.resolve_recipe(cfg), 0, tmp_path, compute_loss)
    assert (weights[f'{layer}.weight'] > original).all() and torch.equal(
        detector.net.get_submodule(layer).weight, original
    )


@pytest.mark.parametrize('suffix', ['.safetensors', '.pth'])
def test_merged_checkpoint_uses_the_prompts_of_its_tasks(owl, shapes, tmp_path, suffix):
    merged, prompt = tmp_path / f'merged{suffix}', 'round thing'
    task = learn_task(owl, shapes, tmp_path / 'task', prompts={'disc': prompt})
    editing.merge([task], merged, 'average', detector=owl, **CPU)
    results = {}
    for name, flags in dict(stored=(), equal=('--prompt', f'disc={prompt}'), other=('--prompt', 'disc=disc')).items():
        run_test(
            tmp_path / name, owl, shapes, '--limit', 1, *flags, '--cfg-options', f'load_from={merged}', method='frozen'
        )
        results[name] = predictions(tmp_path / name)
    assert results['stored'] == results['equal'] != results['other']

    # A task that is learned on the merged model inherits the prompt, and the next merge keeps it.
    task = learn_task(owl, shapes, tmp_path / 'second', checkpoint=merged)
    assert editing.list_tasks(task)[0]['classes']['disc'] == prompt
    with pytest.raises(InputError, match='is the base model of these tasks'):
        editing.merge([task], merged, 'average', detector=owl, overwrite=True)
    editing.merge([task], tmp_path / 'second.pth', 'average', detector=owl, **CPU)
    detector = AdaptiveDetector(['cat', 'Disc'], owl, 'frozen', checkpoint=tmp_path / 'second.pth', **CPU)
    assert detector.detector.texts == ('cat', prompt)


def test_shots_come_from_a_validation_split_only_if_it_is_named(owl, tmp_path):
    for split, seed in (('valid', 1), ('test', 2), ('train', 3)):
        if split == 'train':
            with pytest.raises(InputError, match='--split'):
                learn_task(owl, tmp_path / 'data', tmp_path / 'task')
        annotations = write_shapes(tmp_path / 'data' / split, [seed])
        annotations.rename(annotations.with_name('_annotations.coco.json'))
    for split, expected in ((None, '00003.png'), ('valid', '00001.png')):
        task = learn_task(owl, tmp_path / 'data', tmp_path / f'{split}.task', split=split)
        assert editing.list_tasks(task)[0]['files'] == [expected]


def test_stock_detector_raises_before_data_or_weights_are_read(stock_project, tasks, tmp_path):
    detector = str(stock_project('retinanet')[0])
    with pytest.raises(InputError, match='does not implement SupportsEditing'):
        learn_task(detector, tmp_path / 'missing', tmp_path / 'task', checkpoint='missing.pth')
    with pytest.raises(InputError, match='does not implement SupportsEditing'):
        merge_tasks(detector, tasks, tmp_path, checkpoint='missing.pth')


def test_list_does_not_import_torch(tasks):
    program = 'import sys; from mmdet_ttaod.cli import main; main(); print("torch" in sys.modules)'
    output = subprocess.check_output([sys.executable, '-c', program, 'abme', 'list', tasks[1]], text=True)
    assert re.fullmatch(r'task1 \(\w+\): 1 images of square, disc\nFalse\n', output)


def test_learn_merge_and_test_from_the_command_line(any_detector, datasets, shapes, tmp_path, capsys):
    flags = ('--detector', any_detector, '--device', 'cpu', '--precision', 'fp32')
    recipe = tmp_path / 'recipe.py'
    recipe.write_text(f"_base_ = [__import__('mmdet_ttaod').config_path('abme/own_data.py')]\nfinetune = {RECIPE!r}")
    ttaod('abme', 'learn', '--data', datasets[0], '--shots', 1, '--out', tmp_path / 'a', '--config', recipe, *flags)
    ttaod('abme', 'learn', '--shot-file', datasets[1], '--out', tmp_path / 'b', '--config', recipe, *flags)
    ttaod('abme', 'add', tmp_path / 'total', tmp_path / 'a', tmp_path / 'b')
    ttaod(
        'abme', 'merge', tmp_path / 'total', '--out', tmp_path / 'm.safetensors', '--retain', datasets[1].parent, *flags
    )
    capsys.readouterr()
    ttaod('abme', 'list', tmp_path / 'total')
    assert re.fullmatch(
        r'a \(\w+\): [12] images of dog, cat\nb \(\w+\): 1 images of square, disc\n', capsys.readouterr().out
    )
    run_test(tmp_path / 'base', any_detector, shapes, '--limit', 3)
    ttaod(
        'test',
        'ttaod/own_data.py',
        tmp_path / 'm.safetensors',
        '--data',
        shapes,
        '--limit',
        3,
        '--method',
        'ttaod',
        '--work-dir',
        tmp_path / 'merged',
        *flags,
    )
    assert predictions(tmp_path / 'base') != predictions(tmp_path / 'merged')


def test_stock_mmdet_loads_a_merged_pth(gdino, models, tasks, tmp_path):
    editing.merge(tasks, tmp_path / 'merged.pth', detector=gdino, **CPU)
    model = stock.build_model(tiny.GDINO, tiny.overrides(tiny.GDINO, str(models / 'mm-gdino-t-bert'), layers=1))
    model.load_state_dict(torch.load(tmp_path / 'merged.pth', weights_only=True)['state_dict'], strict=True)
    assert_close(dict(model.state_dict()), merge_tasks(gdino, tasks, tmp_path), atol=0, rtol=0)


def test_task_from_an_external_checkpoint(gdino, datasets, tmp_path):
    base = build_detector(gdino).net.state_dict()
    ffn = 'decoder.layers.0.ffn.layers.1.weight'
    tuned = base | {ffn: base[ffn] + 0.01, 'level_embed': base['level_embed'] + 1}
    torch.save(tuned, tmp_path / 'tuned.pth')
    with pytest.raises(InputError, match='also changed level_embed.*--other-layers'):
        learn_task(gdino, datasets[0], tmp_path / 'task', finetuned=tmp_path / 'tuned.pth')
    for other_layers, expected in (('drop', base | {ffn: tuned[ffn]}), ('average', tuned)):
        task = learn_task(
            gdino, datasets[0], tmp_path / other_layers, finetuned=tmp_path / 'tuned.pth', other_layers=other_layers
        )
        assert_close(merge_tasks(gdino, [task], tmp_path, 'average'), dict(expected), atol=1e-6, rtol=0)


def test_fine_tuning_lowers_the_loss_deterministically_and_ewc_shrinks_the_change(owl, datasets, tmp_path):
    data, sizes = read_labelled(datasets[1]), []
    recipe = dict(RECIPE, steps=20, lr=1e-3, full_lr_images=dict(vision_model=1))
    for name, ewc in (('a', 0), ('again', 0), ('ewc', 1e6)):
        task = learn_task(
            owl,
            datasets[1],
            tmp_path / name,
            finetune=dict(recipe, ewc=ewc),
            retain=datasets[0].parent,
            retain_classes=['cat'],
        )
        file = TensorFile(task, TASK_KIND)
        sizes.append(sum(file.get('change', weight).norm() for weight in sorted(file.get_weight_names())))
    assert sizes[0] == sizes[1] > 1.5 * sizes[2]
    merge_tasks(owl, [tmp_path / 'a'], tmp_path)
    losses = []
    for detector in (build_detector(owl), build_detector(owl, checkpoint=str(tmp_path / 'merged.safetensors'))):
        detector.set_classes(list(data.categories))
        view = View([detector.resize])(read_image(*data.images[0].file))
        losses.append(detector.compute_total_loss([view], [get_targets(data.images[0], data)]))
    assert losses[1] < 0.8 * losses[0]


def test_shots_cover_every_class_up_to_its_image_count(tmp_path):
    data = read_labelled(write_shapes(tmp_path, range(30)))
    rare = data.images[4].boxes[0]._replace(label='rare')
    data.categories['rare'] = 9
    data.images[4].boxes += [rare._replace(xywh=(50, 50, 40, 40)), rare._replace(xywh=(5, 5, 0, 9))]
    sampled = sample_shots(data, 3, seed=0)
    image_counts = {
        name: sum(any(box.label == name for box in image.boxes) for image in sampled.images) for name in data.categories
    }
    assert (
        min(image_counts['disc'], image_counts['square']) >= 3
        and image_counts['rare'] == 1
        and len(sampled.images) <= 6
    )
    assert sampled.images == sample_shots(data, 3, seed=0).images != sample_shots(data, 3, seed=1).images
    targets = get_targets(data.images[4], data)
    assert targets.boxes[targets.labels == 2].tolist() == [[50 / 64, 50 / 64, 1, 1]]


def test_benchmark_scores_custom_tasks_and_resumes(owl, datasets, shapes, tmp_path, capsys, monkeypatch):
    task_configs = {
        name: dict(train=dict(path=str(data)), test=dict(path=str(data)))
        for name, data in zip('ab', datasets[::2], strict=True)
    }
    (tmp_path / 'mine.py').write_text(
        f"_base_ = [__import__('mmdet_ttaod').config_path('abme/own_data.py')]\ntasks = {task_configs!r}\n"
        f'finetune = {dict(RECIPE, steps=25)!r}\ntest_dataloader = dict(num_workers=0)'
    )
    command = (
        'abme',
        'benchmark',
        tmp_path / 'mine.py',
        '--detector',
        owl,
        '--old-data',
        shapes,
        '--work-dir',
        tmp_path / 'run',
    )
    command += ('--shots', 1, '--solver', 'auto', 'ridge:5', '--retain', datasets[1].parent)
    ttaod(*command)
    out, results = capsys.readouterr().out, json.loads((tmp_path / 'run/results.json').read_text())
    run = results['runs'][0]
    scores = run['merged']['auto']['scores']
    assert 0 < scores['a'] < 100 and 0 < scores['b'] < 100 and scores['a'] != run['fine_tuned']['a']
    assert run['merged']['auto']['AGR'] == pytest.approx(
        100 * (scores['a'] + scores['b']) / sum(run['fine_tuned'].values())
    )
    assert re.search(r'a +b +Avg +old data +RR +AGR', out) and 'ridge:5' in out
    for name in ('learn_task', 'solve_merged_weights'):
        monkeypatch.setattr(f'mmdet_ttaod.apis.editing_benchmark.{name}', None)
    ttaod(*command, '--resume')
    assert capsys.readouterr().out == out


@pytest.mark.parametrize(('name', 'count'), [('cdfsod', 6), ('odinw13', 13)])
def test_shipped_benchmark_raises_on_missing_data(name, count, tmp_path):
    assert len(config(f'abme/{name}.py').tasks) == count
    with pytest.raises(InputError, match='no data at'):
        ttaod('abme', 'benchmark', f'abme/{name}.py', '--data', tmp_path, '--work-dir', tmp_path / 'run')


def test_schedule_scales_the_learning_rate(owl, datasets, tmp_path):
    sizes = []
    for name, factor in (('plain', 1), ('slow', 0.1)):
        recipe = dict(RECIPE, lr=1e-4, schedule=dict(type='LinearLR', start_factor=factor, end_factor=factor))
        task = TensorFile(learn_task(owl, datasets[0], tmp_path / name, finetune=recipe), TASK_KIND)
        sizes.append(task.get('change', max(task.get_weight_names())).norm().item())
    assert sizes[1] == pytest.approx(0.1 * sizes[0], rel=0.05)


@pytest.mark.parametrize(('full_lr_images', 'factor'), [(2, 1), (16, 0.25)])
def test_full_lr_images_scales_only_the_matching_layers(owl, datasets, tmp_path, full_lr_images, factor):
    sizes = []
    for images in (1, full_lr_images):
        recipe = dict(RECIPE, steps=1, layers='', full_lr_images=dict(vision_model=images))
        task = TensorFile(learn_task(owl, datasets[0], tmp_path / str(images), None, finetune=recipe), TASK_KIND)
        sizes.append({name: task.get('change', name).norm().item() for name in task.get_weight_names()})
    assert {'vision_model' in name for name in sizes[0]} == {True, False}
    for name, size in sizes[0].items():
        assert sizes[1][name] == pytest.approx(size * (factor if 'vision_model' in name else 1), rel=1e-3)


def test_learning_keeps_the_multiprocessing_start_method(owl, datasets, tmp_path):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method('spawn', force=True)
    try:
        learn_task(owl, datasets[1], tmp_path / 'task')
        assert multiprocessing.get_start_method() == 'spawn'
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_statistics_of_a_wide_layer_are_its_second_moments():
    keys, accumulator = (
        torch.randn(1500, 900, generator=torch.Generator().manual_seed(0)),
        statistics._GramAccumulator(),
    )
    for part in keys.split(300):
        accumulator.add(part)
    assert_close(
        statistics.to_gram_matrix(accumulator.to_stored(2)), 2 * keys.double().T @ keys.double(), atol=1e-2, rtol=0
    )
