"""Our OWL-ViT against transformers' own."""

import numpy as np
import pytest
import torch
from helpers import apply_prompts, build_adapter, build_detector, draw_shape_images, get_real_data
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_convert
from transformers import OwlViTForObjectDetection, OwlViTProcessor

from mmdet_ttaod.structures.detections import Detections, Prompts
from mmdet_ttaod.utils.errors import InputError


def test_outputs_equal_transformers_with_literal_prompt_tokens(owl, models):
    adapter = build_adapter(owl, 'frozen')
    detector, view = adapter.detector, adapter.test_view(draw_shape_images(1)[0])
    reference = OwlViTForObjectDetection.from_pretrained(models / 'owl').eval()

    def assert_equal_outputs(prompts):
        expected = reference(**detector.tokens, pixel_values=detector._normalize(view)[None])
        queries = apply_prompts(detector, prompts, detector, [view])[0]
        assert_close(queries.scores, expected.logits[0].sigmoid(), atol=1e-5, rtol=0)
        assert_close(queries.boxes, box_convert(expected.pred_boxes[0], 'cxcywh', 'xyxy'), atol=1e-5, rtol=0)

    assert_equal_outputs(Prompts())
    visual = [torch.randn(3, width) for width in detector.visual_prompt_widths]
    for layer, tokens in zip(reference.owlvit.vision_model.encoder.layers, visual, strict=True):
        layer.register_forward_pre_hook(
            lambda _, args, tokens=tokens: (torch.cat([tokens[None], args[0]], 1), *args[1:])
        )
        layer.register_forward_hook(lambda _, args, out: out[:, 3:] if torch.is_tensor(out) else (out[0][:, 3:],))
    assert_equal_outputs(Prompts(None, visual))


def test_box_losses_are_zero_for_a_predicted_box(owl):
    adapter = build_adapter(owl, 'frozen')
    detector, view = adapter.detector, adapter.test_view(draw_shape_images(1)[0])[:, :48, :32]
    queries = detector([view])[0]
    best = queries.scores[:, 1].argmax()
    losses = detector.compute_target_losses(
        [view], [Detections.from_ground_truth(queries.boxes[best][None], torch.tensor([1]))]
    )
    assert len(queries.boxes) == 6 and losses['loss_cls'] > 0
    assert losses['loss_bbox'] + losses['loss_iou'] < 1e-5


def test_context_words_are_read_without_braces(owl):
    detector, image = build_detector(owl), torch.from_numpy(draw_shape_images(1)[0]).permute(2, 0, 1)
    detector.set_classes(['{disc} on a mat', 'disc on a mat', 'disc'])
    with_braces, without_braces, without_context = detector.predict_queries([image])[0].scores.T
    assert_close(with_braces, without_braces)
    assert not torch.allclose(with_braces, without_context, atol=1e-3)


def test_text_over_the_token_limit_raises(owl):
    with pytest.raises(InputError, match='too long.*--prompt'):
        build_adapter(owl, 'frozen', classes=['x' * 60])


def test_trained_model_equals_transformers_pipeline_on_a_photo():
    photo = Image.open(get_real_data('voc100/images/2007_000032.jpg'))
    adapter = build_adapter('owlvit-b32', 'frozen', classes=['aeroplane', 'person'])
    view = adapter.test_view(np.array(photo))
    queries = adapter.detector([view])[0]
    name, texts = 'google/owlvit-base-patch32', ['a photo of a aeroplane', 'a photo of a person']
    with torch.no_grad():
        inputs = OwlViTProcessor.from_pretrained(name)(text=[texts], images=photo, return_tensors='pt')
        # The two pipelines resize with different libraries, which may round a pixel differently, twice.
        pixels = adapter.detector._normalize(view)[None]
        assert_close(pixels, inputs.pixel_values, atol=2.1 / 66, rtol=0)
        inputs['pixel_values'] = pixels
        expected = OwlViTForObjectDetection.from_pretrained(name)(**inputs).logits[0].sigmoid()
    assert expected.max() > 0.2
    assert_close(queries.scores, expected, atol=1e-4, rtol=0)
