"""Weights load strictly and safely, or not at all."""

import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from helpers import build_detector
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from torch.testing import assert_close

from mmdet_ttaod.models.detectors import downloads
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.storage import STATE_KIND, TASK_KIND, TOTAL_KIND, write_tensors


@pytest.fixture
def weights(gdino):
    return build_detector(gdino).net.state_dict()


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize('zipped', [True, False])
def test_training_checkpoint_loads_without_running_code(gdino, weights, tmp_path, zipped):
    extra = {'language_model.language_backbone.body.model.embeddings.position_ids': torch.arange(512)}
    saved = dict(
        state_dict=weights | extra, message_hub=HistoryBuffer([1.0], [1]), meta=FileCreatingPickle(tmp_path / 'ran')
    )
    torch.save(saved, tmp_path / 'epoch_1.pth', _use_new_zipfile_serialization=zipped)
    assert_close(
        build_detector(gdino, checkpoint=str(tmp_path / 'epoch_1.pth')).net.state_dict(), weights, atol=0, rtol=0
    )
    assert not (tmp_path / 'ran').exists()


def test_denoising_embedding_is_optional(gdino, weights, tmp_path):
    del weights['dn_query_generator.label_embedding.weight']
    torch.save(weights, tmp_path / 'converted.pth')
    first, second = (build_detector(gdino, checkpoint=str(tmp_path / 'converted.pth')) for _ in range(2))
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        (lambda weights: weights.pop('level_embed'), 'missing keys level_embed'),
        (lambda weights: weights.update(extra=torch.ones(1)), 'unexpected keys extra'),
        (lambda weights: weights.update(level_embed=torch.ones(2)), 'wrong shapes for level_embed'),
        (lambda weights: weights['level_embed'].fill_(torch.nan), 'NaN or infinite weights in level_embed'),
    ],
)
def test_mismatched_checkpoint_raises(gdino, weights, tmp_path, change, cause):
    change(weights)
    torch.save(weights, tmp_path / 'wrong.pth')
    with pytest.raises(InputError, match=f'wrong.pth.*{cause}'):
        build_detector(gdino, checkpoint=str(tmp_path / 'wrong.pth'))


@pytest.mark.parametrize('name', ['cut.pth', 'cut.safetensors', 'missing.pth'])
def test_truncated_or_missing_file_raises_with_its_name(gdino, models, tmp_path, name):
    if name.startswith('cut'):
        (tmp_path / name).write_bytes((models / 'mm-gdino-t.pth').read_bytes()[:5000])
    with pytest.raises(InputError, match=f'{name} (is cut short|is truncated|does not exist)'):
        build_detector(gdino, checkpoint=str(tmp_path / name))


def test_url_is_downloaded_once_and_a_failure_gives_advice(gdino, models, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, 'get_dir', lambda: str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with HTTPServer(('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory=models)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f'http://127.0.0.1:{server.server_port}'
        downloaded = build_detector(gdino, checkpoint=f'{address}/mm-gdino-t.pth')
        with pytest.raises(InputError, match='Cannot download .*gone.pth.*pass it as the checkpoint'):
            build_detector(gdino, checkpoint=f'{address}/gone.pth')
        server.shutdown()
    assert build_detector(gdino, checkpoint=f'{address}/mm-gdino-t.pth').fingerprint == downloaded.fingerprint
    assert [path.name for path in (tmp_path / 'checkpoints').iterdir()] == ['mm-gdino-t.pth']


def test_failed_hub_download_gives_advice(monkeypatch):
    def raise_forbidden(*_):
        raise OSError('403 Forbidden')

    monkeypatch.setattr(downloads, 'hf_hub_download', raise_forbidden)
    with pytest.raises(InputError, match='someone/something.*403 Forbidden.*local directory'):
        downloads.get_model_directory('someone/something', ['config.json'])


def test_stored_file_has_default_or_previous_permissions(tmp_path):
    plain, stored = tmp_path / 'plain', tmp_path / 'stored.safetensors'
    plain.touch()
    for _ in range(2):
        write_tensors(stored, dict(x=torch.ones(1)), 'a test')
        assert stored.stat().st_mode == plain.stat().st_mode
        plain.chmod(0o640)
        stored.chmod(0o640)


@pytest.mark.parametrize('name', ['stored', 'stored.safetensors'])
@pytest.mark.parametrize(
    ('kind', 'advice'), [(TASK_KIND, 'abme merge'), (TOTAL_KIND, 'abme merge'), (STATE_KIND, '--state')]
)
def test_task_or_state_given_as_checkpoint_gives_advice(owl, tmp_path, name, kind, advice):
    write_tensors(tmp_path / name, dict(x=torch.ones(1)), kind)
    with pytest.raises(InputError, match=f'{name} holds {kind}, not a checkpoint.*{advice}'):
        build_detector(owl, checkpoint=str(tmp_path / name))


def test_failed_download_of_default_weights_names_the_hugging_face_checkpoint(tmp_path, monkeypatch):
    def raise_certificate_error(*_):
        raise OSError('certificate has expired')

    monkeypatch.setattr(torch.hub, 'get_dir', lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', raise_certificate_error)
    with pytest.raises(InputError, match='expired.*openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_grit_v3det'):
        build_detector('mm-gdino-t')


@pytest.mark.skipif(not hasattr(torch.serialization, 'safe_globals'), reason='this torch unpickles anything')
def test_mmengine_loader_allows_training_history_and_nothing_else(tmp_path):
    allowed_before = torch.serialization.get_safe_globals()
    torch.save(dict(history=HistoryBuffer([1.0, 3.0], [1, 1])), tmp_path / 'history.pth')
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'history.pth'))['history'].mean() == 2
    for payload in (FileCreatingPickle(tmp_path / 'ran'), HistoryBuffer.update):
        torch.save(dict(meta=payload), tmp_path / 'other.pth')
        with pytest.raises((pickle.UnpicklingError, ValueError), match='not (an )?allowed'):
            CheckpointLoader.load_checkpoint(str(tmp_path / 'other.pth'))
    assert not (tmp_path / 'ran').exists() and set(torch.serialization.get_safe_globals()) == set(allowed_before)
