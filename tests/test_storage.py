"""Atomic writes, format versions and the metadata of merged checkpoints."""

import errno
import json
import os
import subprocess
import sys

import pytest
import torch

from mmdet_ttaod.datasets.class_prompts import resolve_class_prompts
from mmdet_ttaod.utils import storage
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.merged_checkpoint import read_merged_metadata, write_merged_checkpoint

WRITER = """
import sys
from mmdet_ttaod.utils.storage import write_atomically
with write_atomically(sys.argv[1]) as scratch:
    scratch.write_text('partial')
    print('torch' in sys.modules, flush=True)
    sys.stdin.read()
"""


def test_atomic_write_keeps_a_symbolic_link_and_the_permissions(tmp_path):
    target, link = tmp_path / 'store/state', tmp_path / 'link'
    storage.write_text(target, 'old')
    target.chmod(0o640)
    link.symlink_to(target)
    storage.write_text(link, 'new')
    assert link.is_symlink() and target.read_text() == 'new' and target.stat().st_mode & 0o777 == 0o640
    assert os.listdir(target.parent) == ['state']


def test_scratch_of_a_killed_writer_is_removed_and_that_of_a_running_one_is_kept(tmp_path):
    command = [sys.executable, '-c', WRITER, tmp_path / 'output']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == 'False\n'
        storage.remove_stale_scratch(tmp_path)
        assert [path.read_text() for path in tmp_path.glob('.*/partial')] == ['partial']
        writer.kill()
        writer.wait()
    storage.write_text(tmp_path / 'other', 'text')
    assert os.listdir(tmp_path) == ['other']


@pytest.mark.parametrize('name', ['merged.pth', 'merged.safetensors', 'text.json'])
def test_failed_write_is_a_short_error_and_keeps_the_old_file(tmp_path, name):
    resource, path = pytest.importorskip('resource'), tmp_path / name
    path.write_text('old')
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f'^Cannot write {path}: .*{os.strerror(errno.EFBIG)}'):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            if name == 'text.json':
                storage.write_json(path, [0] * 50_000)
            else:
                write_merged_checkpoint(path, dict(weight=torch.zeros(50_000)), [])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == 'old' and os.listdir(tmp_path) == [name]


def test_deeply_nested_json_raises_input_error(tmp_path):
    (tmp_path / 'deep.json').write_text('[' * 500_000 + ']' * 500_000)
    with pytest.raises(InputError, match='deep.json .* nested too deeply'):
        storage.read_json(tmp_path / 'deep.json')


def test_each_kind_has_its_own_newest_version(tmp_path):
    path = tmp_path / 'file'
    for version in (1, 2):
        storage.save_tree(path, storage.STATE_KIND, dict(values=[torch.arange(3), 'text']), version)
        tree, stored_version = storage.load_versioned_tree(path, storage.STATE_KIND)
        assert (tree['values'][0].tolist(), tree['values'][1], stored_version) == ([0, 1, 2], 'text', version)
    for kind, version in ((storage.STATE_KIND, 3), (storage.TASK_KIND, 2)):
        storage.save_tree(path, kind, {}, version)
        with pytest.raises(InputError, match=f'format version {version}.*Upgrade'):
            storage.load_versioned_tree(path, kind)


@pytest.mark.parametrize(('content', 'allowed'), [(None, True), ('', True), ('1', True), ('0', False), ('{', False)])
def test_only_own_output_is_overwritable(tmp_path, content, allowed):
    path = tmp_path / 'file'
    if content is not None:
        path.write_text(content)
    try:
        storage.check_overwritable(path, lambda file: json.loads(file.read_text()))
    except InputError as error:
        assert not allowed and 'not written by this command' in str(error)
    else:
        assert allowed


@pytest.mark.parametrize('suffix', ['.pth', '.safetensors'])
def test_class_prompts_of_a_merged_checkpoint(tmp_path, suffix):
    path = tmp_path / f'merged{suffix}'
    classes = [{'RBC': 'red blood cell', '0': 'platelet'}, {'0': 'shark', 'ray': 'ray', 'Jelly_Fish': 'medusa'}]
    tasks = [dict(name='task', id='id', classes=entry) for entry in classes]
    write_merged_checkpoint(path, dict(weight=torch.ones(2)), tasks, detector='owlvit-b32')
    assert read_merged_metadata(path)['detector'] == 'owlvit-b32'
    assert resolve_class_prompts(path, ['rbc', '0', 'cat']) == {'rbc': 'red blood cell', '0': 'platelet'}
    assert resolve_class_prompts(path, ['0', 'ray', 'jelly fish']) == {'0': 'shark', 'jelly fish': 'medusa'}
    assert resolve_class_prompts(path, ['RBC', '0'], {'rbc': 'disc'}) == {'rbc': 'disc', '0': 'platelet'}
    with pytest.raises(InputError, match="different prompts for the class '0'"):
        resolve_class_prompts(path, ['0'])


def test_other_checkpoints_have_no_merge_metadata(tmp_path):
    torch.save(dict(meta=dict(epoch=1), state_dict=dict(weight=torch.ones(2))), tmp_path / 'other.pth')
    (tmp_path / 'text.pth').write_text('text')
    for checkpoint in (None, 'owner/repository', tmp_path, tmp_path / 'other.pth', tmp_path / 'text.pth'):
        assert read_merged_metadata(checkpoint) is None
