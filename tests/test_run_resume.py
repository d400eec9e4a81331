"""`ttaod run` loses nothing to an interruption."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys

import av
import pytest
from command_helpers import fail_on_call, get_run_arguments, read_json, run_unlabelled, write_config, write_video
from helpers import ROOT, SHAPES, draw_shape_images
from safetensors.torch import load_file
from stream_servers import PASSWORD, serve_stream
from torch.testing import assert_close

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.cli import main
from mmdet_ttaod.utils.errors import InputError

OUTPUT_FLAGS = ('--yolo', '--export', 'coco', 'yolo', '--baseline', '--threshold', 0.4)


@pytest.fixture(scope='module')
def source(shapes, tmp_path_factory):
    """A video of five frames, seven images with a broken one among them, and a video of six frames."""
    directory = shutil.copytree(shapes.parent / 'images', tmp_path_factory.mktemp('source') / 'media/b')
    (directory / '00002_broken.png').write_text('not an image')
    write_video(directory.parent / 'a.mp4', draw_shape_images(5))
    write_video(directory.parent / 'c.mp4', draw_shape_images(6))
    return directory.parent


@pytest.fixture(scope='module')
def flags(source):
    config = write_config(source.with_name('config.py'), custom_hooks=[dict(type='SignalHook')])
    return (source, *OUTPUT_FLAGS, '--config', config)


@pytest.fixture(scope='module')
def expected_outputs(owl, flags, source):
    run_unlabelled(source.with_name('unbroken'), owl, *flags)
    return read_outputs(source.with_name('unbroken'))


def read_outputs(work_dir):
    """The content of every result file, without timings. A video is reduced to its frame times."""
    outputs = {}
    for path in work_dir.rglob('*'):
        name = path.relative_to(work_dir).as_posix()
        if path.suffix == '.mp4' and path.is_file():
            with av.open(str(path)) as container:
                outputs[name] = [frame.time for frame in container.decode(video=0)]
        elif name == 'summary.json':
            outputs[name] = read_json(path) | dict(seconds=None, state=None)
        elif path.suffix == '.jsonl':
            outputs[name] = re.sub(r'seconds": ?[\d.e-]+', '', path.read_text())
        elif path.is_file() and not re.match(r'\d{8}_|settings|state|run.log|.lock', name):
            outputs[name] = path.read_bytes().replace(bytes(work_dir), b'')
    return outputs


@pytest.mark.parametrize(('signal_name', 'batch_index'), [('SIGINT', 0), ('SIGTERM', 3), ('SIGINT', 7)])
def test_signal_saves_the_state_and_resume_completes_the_run(
    owl, flags, expected_outputs, signal_name, batch_index, tmp_path, monkeypatch
):
    work_dir, flags = tmp_path / 'run', (*flags, '--state', tmp_path / 'state')
    with monkeypatch.context() as patch:
        patch.setenv('TEST_SIGNAL', f'{signal_name}:{batch_index}')
        assert main(get_run_arguments(work_dir, owl, *flags)) == 128 + signal.Signals[signal_name]
    detector = AdaptiveDetector(SHAPES, owl, 'ttaod', device='cpu')
    detector.load(tmp_path / 'state')
    assert detector.adapter.batch_index == batch_index + 1
    with pytest.raises(InputError, match='unfinished run.*--resume'):
        run_unlabelled(work_dir, owl, *flags)
    with pytest.raises(InputError, match='threshold was 0.4 and is now 0.5'):
        run_unlabelled(work_dir, owl, *flags, '--resume', '--threshold', 0.5)
    for _ in range(2):  # Resuming a finished run changes nothing.
        _, summary = run_unlabelled(work_dir, owl, *flags, '--resume')
        assert read_outputs(work_dir) == expected_outputs
    assert (summary['images'], summary['skipped_count'], summary['adaptation']['batches']) == (18, 1, 9)
    assert_close(load_file(tmp_path / 'state'), load_file(flags[0].with_name('unbroken') / 'state.safetensors'))


def test_interrupt_ends_a_live_run_that_stores_no_credentials(owl, flags, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv('TEST_SIGNAL', 'SIGTERM:2')
    with serve_stream('rtsp') as server:
        assert main(get_run_arguments(tmp_path, owl, server.url, *flags[1:])) == 0
    summary, images = read_json(tmp_path / 'summary.json'), read_json(tmp_path / 'images.json')['images']
    assert (summary['images'], summary['dropped_frames']) == (6, images[-1]['id'] - 6)
    assert read_outputs(tmp_path)['annotated.mp4'] == pytest.approx([image['time'] for image in images], abs=1e-3)
    assert (tmp_path / 'state.safetensors').exists() and PASSWORD not in str(capfd.readouterr())
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob('*') if path.is_file())


def test_killed_run_resumes(owl, flags, expected_outputs, tmp_path):
    arguments = get_run_arguments(tmp_path, owl, *flags, '--cfg-options', 'test_cfg.snapshot_interval=0')
    environment = dict(os.environ, TEST_SIGNAL='SIGKILL:7', PYTHONPATH=f'{ROOT}{os.pathsep}{ROOT / "tests"}')
    process = subprocess.run([sys.executable, '-m', 'mmdet_ttaod', *arguments], env=environment)
    assert process.returncode == -signal.SIGKILL
    interrupted = read_outputs(tmp_path)
    assert len(read_json(tmp_path / 'images.json')['images']) == 16 and len(interrupted['annotated/c.mp4']) >= 3
    run_unlabelled(tmp_path, owl, *flags, '--resume')
    assert read_outputs(tmp_path) == expected_outputs


def test_full_disk_is_a_short_error_and_resumable(owl, flags, expected_outputs, tmp_path, monkeypatch, capsys):
    flags = (*flags, '--cfg-options', 'test_cfg.snapshot_interval=0', 'test_dataloader.num_workers=0')
    with monkeypatch.context() as patch:
        writes = fail_on_call(patch, os, 'fsync', 0, None)
        run_unlabelled(tmp_path / 'counted', owl, *flags)
    for number in (*range(3, len(writes), len(writes) // 5), len(writes)):
        with monkeypatch.context() as patch:
            fail_on_call(patch, os, 'fsync', number, OSError(errno.ENOSPC, 'No space left on device'))
            assert main(get_run_arguments(tmp_path / str(number), owl, *flags)) == 1
        assert re.fullmatch('error: .*No space left on device.*', capsys.readouterr().err.splitlines()[-1])
        run_unlabelled(tmp_path / str(number), owl, *flags, '--resume')
        assert read_outputs(tmp_path / str(number)) == expected_outputs


@pytest.mark.skipif(os.name != 'posix', reason='sets a resource limit')
def test_file_size_limit_is_a_short_error_and_resumable(owl, flags, expected_outputs, tmp_path):
    """The limit is below the size of a detector input, which the workers must therefore not put in shared memory."""
    limit = 'import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))'
    script = f'import sys, mmdet_ttaod.cli as cli; {limit}; sys.exit(cli.main())'
    environment = dict(os.environ, PYTHONPATH=f'{ROOT}{os.pathsep}{ROOT / "tests"}')
    command = [sys.executable, '-B', '-c', script, *get_run_arguments(tmp_path, owl, *flags)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1 and 'Traceback' not in process.stderr, process.stderr
    assert process.stderr.splitlines()[-1].startswith('error: ') and read_json(tmp_path / 'predictions.json')
    run_unlabelled(tmp_path, owl, *flags, '--resume')
    assert read_outputs(tmp_path) == expected_outputs


def test_resume_refuses_a_changed_source_or_state(owl, flags, shapes, tmp_path, monkeypatch):
    photos = shutil.copytree(shapes.parent / 'images', tmp_path / 'photos')
    flags = (photos, *flags[-2:], '--state', tmp_path / 'state')
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv('TEST_SIGNAL', 'SIGINT:1')
        run_unlabelled(tmp_path / 'interrupted', owl, *flags)
    run_unlabelled(tmp_path / 'other', owl, *flags)
    saved = (tmp_path / 'state').read_bytes()
    with pytest.raises(InputError, match='state was changed after this run was interrupted'):
        run_unlabelled(tmp_path / 'interrupted', owl, *flags, '--resume')
    assert (tmp_path / 'state').read_bytes() == saved
    (photos / '00000.png').unlink()
    with pytest.raises(InputError, match='Cannot resume .* source_digest'):
        run_unlabelled(tmp_path / 'interrupted', owl, *flags, '--resume')
