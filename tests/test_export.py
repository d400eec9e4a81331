"""Exported models in ONNX Runtime against the detectors that they came from."""

import json
import re

import pytest
import torch
from helpers import ROOT, SHAPES, adapt, build_adapter, build_detector, draw_shape_images, draw_shapes, ttaod
from PIL import Image
from torch.testing import assert_close

from mmdet_ttaod.utils.errors import InputError

onnx = pytest.importorskip('onnx')
onnxruntime = pytest.importorskip('onnxruntime')


def export(out, detector, *flags, classes=SHAPES):
    ttaod('export', '--classes', *classes, '--out', out, '--detector', detector, *flags)
    return onnxruntime.InferenceSession(out)


def run_session(session, inputs):
    return [
        torch.from_numpy(output[0]) for output in session.run(['boxes', 'scores'], dict(image=inputs[None].numpy()))
    ]


def create_inputs(adapter, size=(64, 64)):
    """Noise keeps Grounding DINO's proposals from being tied."""
    inputs = adapter.test_view(draw_shapes(9, size)[0])
    return inputs // 2 + torch.randint(100, inputs.shape, generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize(('fixture', 'method'), [('owl', 'ttaod'), ('owl', 'mean-teacher'), ('gdino', 'ttaod')])
def test_export_matches_the_adapted_detector(request, fixture, method, tmp_path, capsys):
    detector = request.getfixturevalue(fixture)
    rates = dict(text_prompts=dict(lr=0.1)) if method == 'ttaod' else dict(weights=dict(lr=0.01))
    adapter = build_adapter(detector, method, **rates)
    adapt(adapter, draw_shape_images(4))
    adapter.save_state(tmp_path / 'state')
    session = export(tmp_path / 'model.onnx', detector, '--state', tmp_path / 'state')
    for size in ((64, 64), (150, 70), (70, 101)):
        inputs = create_inputs(adapter, size)
        with torch.no_grad():
            (expected,), (frozen,) = adapter.predict_teacher([inputs]), adapter.detector.predict_queries([inputs])
        assert (expected.scores - frozen.scores).abs().max() > 1e-2
        assert_close(run_session(session, inputs), list(expected[:2]), atol=1e-4, rtol=0)
    output = capsys.readouterr().out
    assert ('text_prompts, visual_prompts.' if method == 'ttaod' else ': weights.') in output
    assert ('Cannot be exported: memory' in output) == (method == 'ttaod')
    assert json.loads(session.get_modelmeta().custom_metadata_map['classes']) == SHAPES
    names = [tensor.name for tensor in onnx.load(tmp_path / 'model.onnx').graph.initializer]
    assert any('norm' in name for name in names) and not any(adapter.detector.language_prefix in name for name in names)
    with pytest.raises(InputError, match='learned with the class texts disc, square, not square, disc'):
        export(tmp_path / 'model.onnx', detector, '--state', tmp_path / 'state', classes=SHAPES[::-1])


def test_export_has_the_weights_and_prompts_of_a_merged_checkpoint(owl, shapes, tmp_path):
    task, merged = tmp_path / 'task', tmp_path / 'merged.safetensors'
    common = '--detector', owl, '--device', 'cpu', '--precision', 'fp32'
    ttaod('abme', 'learn', '--data', shapes, '--shots', 1, '--prompt', 'disc=red dot', '--out', task, *common)
    ttaod('abme', 'merge', task, '--out', merged, *common)
    session = export(tmp_path / 'model.onnx', owl, '--checkpoint', merged)
    inputs = create_inputs(build_adapter(owl, 'frozen'))
    edited, base = build_detector(owl, checkpoint=str(merged)), build_detector(owl)
    for detector in (edited, base):
        detector.set_classes(['red dot', 'square'])
    scores = run_session(session, inputs)[1]
    assert_close(scores, edited.predict_queries([inputs])[0].scores, atol=1e-5, rtol=0)
    assert (scores - base.predict_queries([inputs])[0].scores).abs().max() > 1e-4


def test_auto_state_is_reported_as_not_exported(owl, tmp_path, capsys):
    adapter = build_adapter(owl, 'auto')
    adapt(adapter, draw_shape_images(2))
    adapter.save_state(tmp_path / 'state')
    export(tmp_path / 'model.onnx', owl, '--state', tmp_path / 'state')
    output = capsys.readouterr().out
    assert 'state: nothing.' in output and 'Cannot be exported: correction' in output


def test_only_an_earlier_export_is_overwritten(owl, tmp_path):
    out = tmp_path / 'model.onnx'
    export(out, owl)
    assert export(out, owl, classes=['cat']).get_outputs()[1].shape == [1, 16, 1]
    foreign_model = onnx.load(out)
    foreign_model.producer_name = 'pytorch'
    for content in (foreign_model.SerializeToString(), b'notes\n'):
        out.write_bytes(content)
        with pytest.raises(InputError, match='model.onnx exists and was not written by this command'):
            export(out, owl)
        assert out.read_bytes() == content


@pytest.mark.parametrize('name', ['glip-t', 'detr-r50'])
def test_unsupported_detector_raises_before_loading_weights(name, tmp_path):
    with pytest.raises(InputError, match=f'Only OWL-ViT and Grounding DINO can be exported; {name} is'):
        export(tmp_path / 'model.onnx', name, '--checkpoint', tmp_path / 'missing.pth')


def test_documented_example_prints_the_detections(owl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'photos').mkdir()
    Image.fromarray(draw_shapes(0, (80, 64))[0]).save('photos/street.jpg')
    export(tmp_path / 'model.onnx', owl)
    capsys.readouterr()
    exec(re.search(r'```python\n(.*?)```', (ROOT / 'docs/export.md').read_text(), re.DOTALL)[1], {})
    lines = capsys.readouterr().out.splitlines()
    assert lines and all(line.split()[0] in SHAPES for line in lines)
