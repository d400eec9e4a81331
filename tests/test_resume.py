"""`ttaod test` loses nothing to an interruption, and overwrites nothing."""

import errno
import os
import pickle
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from command_helpers import CPU_FLAGS, fail_on_call, read_json, write_config
from filelock import FileLock
from helpers import ROOT, predictions, run_test, ttaod
from safetensors.torch import load_file, save_file
from test_released_files import convert_enhanced_scores
from torch.testing import assert_close

from mmdet_ttaod.engine.work_dir import get_default_work_dir
from mmdet_ttaod.models.adapter import Adapter
from mmdet_ttaod.utils.errors import InputError

DOMAINS = ('gaussian_noise', 'snow')
FLAGS = ('--corruption', *DOMAINS, '--cfg-options', 'test_cfg.snapshot_interval=0')


def read_all_predictions(work_dir):
    return [predictions(work_dir, domain) for domain in DOMAINS]


@pytest.mark.parametrize('method', ['ttaod-skip', 'mean-teacher', 'auto'])
def test_resume_repeats_only_the_incomplete_batch(owl, shapes, tmp_path, monkeypatch, method):
    run_test(tmp_path / 'unbroken', owl, shapes, *FLAGS, method=method)
    calls = fail_on_call(monkeypatch, Adapter, 'adapt_step', 14, KeyboardInterrupt)  # two calls for each batch
    with pytest.raises(KeyboardInterrupt):
        run_test(tmp_path / 'resumed', owl, shapes, *FLAGS, method=method)
    with pytest.raises(InputError, match='unfinished run.*--resume'):
        run_test(tmp_path / 'resumed', owl, shapes, *FLAGS, method=method)
    with pytest.raises(InputError, match='other settings: seed was 0 and is now 1'):
        run_test(tmp_path / 'resumed', owl, shapes, *FLAGS, '--resume', '--seed', 1, method=method)
    run_test(tmp_path / 'resumed', owl, shapes, *FLAGS, '--resume', method=method)
    assert read_all_predictions(tmp_path / 'resumed') == read_all_predictions(tmp_path / 'unbroken')
    assert len(calls) == 2 * (8 + 1)


def test_resume_refuses_replaced_weights(owl, shapes, tmp_path, monkeypatch):
    """The interrupt comes between two streams, so no snapshot records the weights."""
    weights = shutil.copytree(Path(owl).with_name('owl'), tmp_path / 'weights')
    flags = ('--corruption', *DOMAINS, '--cfg-options', f'load_from={weights}')
    fail_on_call(monkeypatch, Adapter, 'test_step', 3, RuntimeError)
    with pytest.raises(RuntimeError):
        run_test(tmp_path / 'run', owl, shapes, *flags, method='frozen')
    tensors = load_file(weights / 'model.safetensors')
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, weights / 'model.safetensors')
    with pytest.raises(InputError, match="Cannot resume .* detector's weights were replaced"):
        run_test(tmp_path / 'run', owl, shapes, *flags, '--resume', method='frozen')


@pytest.mark.parametrize('method', ['auto', 'ttaod'])
def test_unfinished_run_of_version_0_1_resumes(method, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / 'tests/released', tmp_path / 'released'))
    work_dir, arguments = Path('unfinished', method), runpy.run_path('generate_unfinished.py')['ARGUMENTS'].split()
    arguments += ['--method', method, '--work-dir', work_dir, '--resume']
    with pytest.raises(InputError, match='severity was 5'):
        ttaod(*arguments, '--severity', 4)
    calls = fail_on_call(monkeypatch, Adapter, 'test_step', 0, None)
    ttaod(*arguments)
    expected, actual = read_json(work_dir / 'expected_predictions.json'), predictions(work_dir, 'contrast')
    assert_close(*([entry['bbox'] for entry in entries] for entries in (actual, expected)), atol=0.02, rtol=0)
    expected_scores = torch.tensor([entry['score'] for entry in expected])
    if method == 'ttaod':
        expected_scores = convert_enhanced_scores(expected_scores)
    assert_close(torch.tensor([entry['score'] for entry in actual]), expected_scores, atol=1e-4, rtol=0)
    assert (len(calls), read_json(work_dir / 'results.json')['domains']['contrast']['adaptation']['batches']) == (1, 2)


def test_full_disk_at_any_write_loses_nothing(owl, shapes, tmp_path, monkeypatch):
    flags = (*FLAGS, 'default_hooks.visualization=None', '--protocol', 'continual', '--limit', 2)
    with monkeypatch.context() as patch:
        writes = fail_on_call(patch, os, 'fsync', 0, None)
        run_test(tmp_path / 'unbroken', owl, shapes, *flags)
    assert len(writes) > 10
    for number in range(1, len(writes) + 1):
        with monkeypatch.context() as patch, pytest.raises(OSError, match='No space'):
            fail_on_call(patch, os, 'fsync', number, OSError(errno.ENOSPC, 'No space left on device'))
            run_test(tmp_path / str(number), owl, shapes, *flags)
        run_test(tmp_path / str(number), owl, shapes, *flags, '--resume')
        assert read_all_predictions(tmp_path / str(number)) == read_all_predictions(tmp_path / 'unbroken')


def is_running(process_id):
    try:
        return Path(f'/proc/{process_id}/stat').read_text().rpartition(') ')[2][0] != 'Z'
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
def test_killed_run_leaves_no_workers_and_resumes(owl, shapes, tmp_path):
    config, work_dir = write_config(tmp_path / 'config.py', custom_hooks=[dict(type='SignalHook')]), tmp_path / 'killed'
    arguments = ['test', config, '--detector', owl, '--method', 'ttaod', '--data', shapes, '--work-dir', work_dir]
    command = [sys.executable, '-m', 'mmdet_ttaod', *arguments, *CPU_FLAGS, *FLAGS, 'test_dataloader.num_workers=2']
    environment = dict(os.environ, TEST_SIGNAL='SIGKILL:1', PYTHONPATH=f'{ROOT}{os.pathsep}{ROOT / "tests"}')
    with (tmp_path / 'output').open('w') as output:
        assert subprocess.run(command, env=environment, stdout=output).returncode == -signal.SIGKILL
    workers, deadline = re.findall(r'\d+', (tmp_path / 'output').read_text()), time.monotonic() + 4
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers) >= 2 and not any(map(is_running, workers))
    scratch = work_dir / 'other/.ttaod-scratch-killed'
    scratch.mkdir(parents=True)
    (scratch / 'partial.json').write_text('[')
    run_test(work_dir, owl, shapes, *FLAGS, '--resume', config=config)
    run_test(tmp_path / 'unbroken', owl, shapes, *FLAGS)
    assert read_all_predictions(work_dir) == read_all_predictions(tmp_path / 'unbroken')
    assert not scratch.exists() and not (work_dir / 'progress').exists()


def test_finished_or_running_run_is_not_overwritten(owl, shapes, tmp_path):
    with FileLock(tmp_path / '.lock'), pytest.raises(InputError, match='Another run is writing'):
        run_test(tmp_path, owl, shapes)
    results = run_test(tmp_path, owl, shapes)
    with pytest.raises(InputError, match='holds a finished run'):
        run_test(tmp_path, owl, shapes)
    assert run_test(tmp_path, owl, shapes, '--resume') == results


@pytest.mark.parametrize(
    'name',
    ['run/settings.json', 'run/results.json', 'run/clean/predictions.json', 'run/clean/examples.jpg', 'out.pkl']
    + ['run/progress/clean/notes.txt', 'shown/clean/000003_00002.jpg'],
)
def test_file_of_another_program_is_not_overwritten(owl, shapes, tmp_path, name):
    content = pickle.dumps(dict(theme='dark')) if name.endswith('.pkl') else b'{"theme": "dark"}'
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    flags = ('--out', tmp_path / 'out.pkl', '--show-dir', tmp_path / 'shown', '--resume')
    with pytest.raises(InputError, match='this command'):
        run_test(tmp_path / 'run', owl, shapes, *flags, method='frozen')
    assert (tmp_path / name).read_bytes() == content


def test_earlier_dump_and_pictures_are_replaced(owl, shapes, tmp_path):
    for limit in (2, 3):
        flags = ('--out', tmp_path / 'out.pkl', '--show-dir', tmp_path / 'shown', '--limit', limit)
        run_test(tmp_path / str(limit), owl, shapes, *flags, method='frozen')
    assert len(pickle.loads((tmp_path / 'out.pkl').read_bytes())) == len(list(tmp_path.glob('shown/*/*'))) == 3


def test_default_work_directories_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        (directory := get_default_work_dir('demo', resume=False)).mkdir(parents=True)
        (directory / 'settings.json').touch()
    assert [get_default_work_dir('demo', resume).name for resume in (False, True)] == ['demo-3', 'demo-2']
