"""`AdaptiveDetector`."""

import numpy as np
import pytest
import torch
from command_helpers import write_video
from helpers import SHAPES, draw_shape_images
from PIL import Image
from torch.testing import assert_close
from torchvision.ops import box_iou

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.utils.errors import InputError

CPU = dict(device='cpu', precision='fp32')
IMAGES = draw_shape_images(6)


def get_scores(samples):
    return torch.cat([sample.pred_instances.scores for sample in samples])


def test_paths_pil_images_and_arrays_give_equal_results(owl, tmp_path):
    detector, image = AdaptiveDetector(SHAPES, owl, 'frozen', **CPU), IMAGES[0]
    Image.fromarray(image).save(tmp_path / 'a.png')
    inputs = (tmp_path / 'a.png', str(tmp_path / 'a.png'), Image.fromarray(image), image / 255)
    assert all(torch.equal(get_scores([detector(item)]), get_scores([detector(image)])) for item in inputs)
    assert len(detector(np.stack(IMAGES))) == len(detector(iter(IMAGES))) == 6 and detector([]) == []
    assert detector(inputs[0]).img_path == inputs[1] and detector(image).keys() == ['pred_instances']
    with pytest.raises(InputError, match='height, width'):
        detector(image.transpose(2, 0, 1))


@pytest.mark.parametrize('method', ['ttaod', 'auto'])
@pytest.mark.parametrize('size', [(1, 1), (3, 5000), (2500, 40)])
def test_boxes_cover_tiny_and_very_wide_images(gdino, size, method):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    boxes = AdaptiveDetector(SHAPES, gdino, method, **CPU)([image] * 3)[2].pred_instances.bboxes
    assert (boxes >= 0).all() and (boxes <= torch.tensor(size[::-1] * 2)).all() and boxes.max() > 0.5 * max(size)


def test_threshold_and_nms_iou_select_one_box_for_each_object(owl):
    ranking = AdaptiveDetector(SHAPES, owl, 'frozen', **CPU)(IMAGES[0]).pred_instances
    threshold = ranking.scores[8].item()

    def select(**options):
        return AdaptiveDetector(SHAPES, owl, 'frozen', **options, **CPU)(IMAGES[0]).pred_instances

    unsuppressed, suppressed = select(threshold=threshold, nms_iou=1), select(threshold=threshold, nms_iou=0.01)
    assert_close(unsuppressed.bboxes.unique(dim=0), ranking.bboxes[:9].unique(dim=0))
    assert len(unsuppressed) == len(unsuppressed.bboxes.unique(dim=0)) > len(suppressed) > 0
    assert box_iou(suppressed.bboxes, suppressed.bboxes).triu(1).max() <= 0.01
    assert suppressed.label_names == [SHAPES[label] for label in suppressed.labels]
    assert select(nms_iou=1).scores.min() < threshold
    with pytest.raises(InputError, match=r'threshold must be in \[0, 1\]; got 30'):
        select(threshold=30)


def test_stream_reads_one_batch_ahead_and_equals_calling(owl):
    detector, read_images = AdaptiveDetector(SHAPES, owl, 'ttaod', **CPU), []
    expected = get_scores(detector(IMAGES))
    detector.reset()
    samples = detector.stream(read_images.append(image) or image for image in IMAGES)
    first = next(samples)
    assert len(read_images) == detector.adapter.batch_size == 2 and np.array_equal(first.image, IMAGES[0])
    assert torch.equal(get_scores([first, *samples]), expected)


def test_stream_reads_videos_and_skips_broken_files(owl, tmp_path):
    detector = AdaptiveDetector(SHAPES, owl, 'frozen', **CPU)
    samples = list(detector.stream(write_video(tmp_path / 'clip.mp4', IMAGES, rate=10), stride=2))
    assert [sample.frame_index for sample in samples] == [0, 2, 4]
    assert [sample.time for sample in samples] == pytest.approx([0, 0.2, 0.4])
    (tmp_path / 'broken.png').write_text('not an image')
    with pytest.warns(UserWarning, match='Skipped: .*broken.png'):
        assert len(list(detector.stream(tmp_path))) == 6


def test_one_loaded_detector_serves_several_saved_states(gdino, tmp_path):
    detector, expected = AdaptiveDetector(SHAPES, gdino, 'ttaod', **CPU), {}
    for name, images in (('day', IMAGES[:2]), ('night', [image // 3 for image in IMAGES[:2]])):
        detector.reset()
        detector(images)
        detector.save(tmp_path / name)
        expected[name] = get_scores(detector(IMAGES[2:]))
    other = AdaptiveDetector(['cat'], detector.detector, 'ttaod')
    for name in expected:
        other(IMAGES[0])
        detector.load(tmp_path / name)
        assert torch.equal(get_scores(detector(IMAGES[2:])), expected[name])
    assert not torch.equal(*expected.values()) and other.detector is detector.detector


def test_memory_of_another_crop_size_is_encoded_again(owl, tmp_path):
    models = [dict(memory=dict(encoder=dict(size=size)), pseudo_labels=dict(threshold=0)) for size in (56, 28)]
    large, small = (AdaptiveDetector(SHAPES, owl, 'ttaod', model=model, **CPU) for model in models)
    for detector in (large, small):
        detector(IMAGES[:2])
    large.save(tmp_path / 'state')
    expected = get_scores(small(IMAGES[2:], learn=False))
    assert not torch.allclose(get_scores(large(IMAGES[2:], learn=False)), expected, atol=1e-4)
    small.load(tmp_path / 'state')
    assert_close(get_scores(small(IMAGES[2:], learn=False)), expected)


def test_mismatched_state_is_refused_by_name(gdino, owl, tmp_path):
    detector = AdaptiveDetector(SHAPES, owl, 'ttaod', **CPU)
    detector(IMAGES[:2])
    detector.save(tmp_path / 'state')
    (tmp_path / 'truncated').write_bytes((tmp_path / 'state').read_bytes()[:-10])
    for other, name, cause in (
        (detector, 'truncated', 'is (cut short|truncated)'),
        (AdaptiveDetector(SHAPES, gdino, 'ttaod', **CPU), 'state', 'was saved with another detector'),
        (AdaptiveDetector(['cat'], owl, 'ttaod', **CPU), 'state', r'.* another vocabulary \(disc, square, not cat'),
        (AdaptiveDetector(SHAPES, owl, 'tent', **CPU), 'state', 'was saved with another method'),
    ):
        with pytest.raises(InputError, match=f'{name} {cause}'):
            other.load(tmp_path / name)
    (tmp_path / 'notes.txt').write_text('notes')
    with pytest.raises(InputError, match='notes.txt exists'):
        detector.save(tmp_path / 'notes.txt')


def test_name_that_the_text_encoder_cannot_read_needs_a_prompt(gdino):
    with pytest.raises(InputError, match="cannot read '猫'.*--prompt"):
        AdaptiveDetector(['猫'], gdino, 'frozen', **CPU)
    samples = [
        AdaptiveDetector([name, 'st dog'], gdino, 'frozen', prompts={name: 'cat', 'st dog': text}, **CPU)(IMAGES[0])
        for name, text in (('猫', 'St. Dog?'), ('cat', 'st dog'))
    ]
    assert torch.equal(get_scores(samples[:1]), get_scores(samples[1:]))
    assert '猫' in samples[0].pred_instances.label_names
