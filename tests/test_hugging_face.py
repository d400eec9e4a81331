"""Converted Hugging Face weights against transformers' own models."""

import shutil

import numpy as np
import pytest
import stock
import tiny
import torch
import transformers
from helpers import build_detector, draw_shape_images, get_real_data
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou

from mmdet_ttaod.datasets.transforms.views import View


@pytest.mark.parametrize(
    ('family', 'name', 'architecture'),
    [('GroundingDino', 'gdino-t', tiny.GDINO_ORIGINAL), ('MMGroundingDino', 'mm-gdino-t', tiny.GDINO)],
)
def test_converted_grounding_dino_equals_transformers(tmp_path, family, name, architecture):
    if not hasattr(transformers, f'{family}Config'):
        pytest.skip(f'this transformers has no {family}')
    bert = tiny.write_bert(tmp_path / 'bert')
    swin = dict(embed_dim=16, depths=[2] * 4, num_heads=[1, 2, 2, 4], window_size=4, out_indices=[2, 3, 4])
    config = getattr(transformers, f'{family}Config')(
        backbone_config=transformers.SwinConfig(**swin),
        text_config=transformers.BertConfig.from_pretrained(bert).to_dict(),
        **dict(encoder_layers=2, decoder_layers=2, encoder_ffn_dim=128, decoder_ffn_dim=48, num_queries=12),
    )
    reference = getattr(transformers, f'{family}ForObjectDetection')(config).eval().requires_grad_(False)
    stock.randomize_weights(reference)
    reference.model.decoder.layer_norm.weight.mul_(0.1)
    reference.save_pretrained(tmp_path / 'repository')

    overrides = tiny.overrides(architecture, bert)
    overrides['encoder'].update(
        layer_cfg=dict(ffn_cfg=dict(feedforward_channels=128)),
        text_layer_cfg=dict(ffn_cfg=dict(feedforward_channels=64)),
    )
    # A directory with its own vocabulary needs nothing else.
    shutil.copy(tmp_path / 'bert' / 'vocab.txt', tmp_path / 'repository')
    overrides['language_model']['name'] = 'not-used'
    detector = build_detector(name, checkpoint=str(tmp_path / 'repository'), overrides=overrides)
    detector.set_classes(['cat', 'traffic light'])
    image = torch.from_numpy(draw_shape_images(1)[0]).permute(2, 0, 1).repeat(1, 3, 3)
    image = image // 2 + torch.randint(100, image.shape, generator=torch.Generator().manual_seed(0)).byte()
    queries, caption = detector([image])[0], detector.captions[0]

    expected = reference(pixel_values=detector._normalize(image)[None], input_ids=caption.tokens)
    scores = caption.compute_class_scores(expected.logits[0, :, : caption.tokens.shape[1]], 2)
    assert scores.std() > 1e-3
    assert_close(queries.scores, scores, atol=2e-4, rtol=0)
    assert_close(queries.boxes, box_convert(expected.pred_boxes[0], 'cxcywh', 'xyxy'), atol=2e-4, rtol=0)


def test_folded_resnet_equals_the_stock_forward_and_follows_weight_changes():
    small = dict(backbone=dict(stem_channels=4, base_channels=4), neck=dict(in_channels=[128]))
    overrides = dict(small, encoder=dict(num_layers=1), decoder=dict(num_layers=1))
    detector = build_detector('detr-r50', checkpoint=None, overrides=overrides)
    stock.randomize_weights(detector.net)
    backbone, pixels = detector.net.backbone, torch.randn(2, 3, 50, 70, generator=torch.Generator().manual_seed(0))
    for tensor in (
        backbone.layer2[0].bn2.running_var,
        backbone.layer3[0].downsample[1].running_mean,
        backbone.conv1.weight,
    ):
        tensor += 0.5
        expected = backbone(pixels)[0]  # With gradients enabled, it runs mmdet's forward.
        with torch.no_grad():
            assert_close(backbone(pixels)[0], expected, atol=1e-5 * expected.max().item(), rtol=0)


def test_trained_detr_finds_the_labelled_objects():
    """`benchmarks/detr_parity.py` compares it with transformers' DETR, which needs timm."""
    photo = np.array(Image.open(get_real_data('voc100/images/2007_000032.jpg')))
    detector = build_detector('detr-r50')
    detector.set_classes(['person', 'airplane', 'traffic light'])
    with torch.no_grad():
        (queries,) = detector.predict_queries([View([detector.resize])(photo)])
    detections = detector.select_detections(queries).to_pixels(*photo.shape[:2])
    confident = detections[detections.scores > 0.9]
    assert set(confident.labels.tolist()) == {0, 1}
    assert box_iou(confident.boxes[confident.labels == 1], torch.tensor([[104.0, 78, 375, 183]])).max() > 0.8
