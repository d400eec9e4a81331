"""Input correction: symptoms, filters, and their sequential test against a mock detector with known preferences."""

from collections import Counter
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data
from skimage.metrics import peak_signal_noise_ratio as psnr

from mmdet_ttaod.datasets.transforms.corruptions import corrupt
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.components.correction.deblurring import deconvolve_image
from mmdet_ttaod.models.components.correction.denoising import shrink_dct_coefficients
from mmdet_ttaod.models.components.correction.evidence import compute_purity_weighted_confidence
from mmdet_ttaod.models.components.correction.filters import FILTERS, apply_filters
from mmdet_ttaod.models.components.correction.input_correction import CorrectionResult, InputCorrection
from mmdet_ttaod.models.components.correction.statistics import compute_image_statistics
from mmdet_ttaod.models.stock_samples import unpack_sample
from mmdet_ttaod.structures.detections import Queries
from mmdet_ttaod.structures.samples import pack_image
from mmdet_ttaod.utils.communication import LocalCommunicator
from mmdet_ttaod.utils.errors import InputError

PHOTO = data.astronaut()[:256, 100:356].copy()
VIEW = View([])
NOISY = corrupt(PHOTO, 'impulse_noise', 5, 0, 'photo')
Y, X = np.mgrid[-24:25, -24:25]


def build_queries(best, background):
    return Queries(None, torch.tensor([[best]] * 10 + [[background]] * 30, dtype=torch.float32), None)


class MockStream:
    """The score is the closeness to `preferred_image`, times noise."""

    def __init__(self, preferred_image, spread=0.0, **settings):
        self.correction, self.preferred_image, self.pass_count = InputCorrection(**settings), preferred_image, 0
        self.correction.adapter = SimpleNamespace(test_view=VIEW, communicator=LocalCommunicator())
        self.counts = Counter()
        self.noise = lambda random=np.random.default_rng(0): np.exp(random.normal(0, spread))  # noqa: B008

    def detect(self, views):
        self.pass_count += len(views)
        errors = [(view.float() - VIEW(self.preferred_image)).abs().mean() for view in views]
        return [build_queries(self.noise() / (2 + error / 10), 0.01) for error in errors]

    def feed(self, image, count, learn=True):
        """Returns the last image that was predicted on."""
        for _ in range(count):
            packed = pack_image(image, VIEW)
            batch = [unpack_sample(packed['inputs'], packed['data_samples'], torch.device('cpu'), learn)]
            self.correction.predict(batch, lambda samples: self.detect([sample.inputs for sample in samples]))
            if learn:
                self.counts.update(self.correction.update_state(batch))
        return batch[0].image


@pytest.mark.parametrize(
    ('name', 'symptom', 'decibels'),
    [
        ('speckle_noise', 'noisy', 5),
        ('impulse_noise', 'speckled', 15),
        ('gaussian_blur', 'blurred', 1),
        ('contrast', 'flat', 10),
        ('pixelate', 'pixelated', 0.3),
        ('jpeg_compression', 'blocky', 0.3),
    ],
)
def test_a_symptom_is_seen_and_its_filter_restores_the_image(name, symptom, decibels):
    shifted = corrupt(PHOTO, name, 5, 0, 'photo')
    statistics = compute_image_statistics(shifted)
    assert symptom in statistics.detect_symptoms()
    assert psnr(PHOTO, apply_filters(shifted, statistics, [symptom])) > psnr(PHOTO, shifted) + decibels


@pytest.mark.parametrize(
    ('shape', 'size', 'kernel'),
    [
        ('disc', 6, (6.5 - np.hypot(Y, X)).clip(0, 1)),
        ('gaussian', 3, np.exp(-(Y**2 + X**2) / 18)),
        ('line', 15, (abs(Y) <= 7) * (X == 0)),
        ('trail', 6, np.exp(-X / 6) * (X >= 0) * (Y == 0)),
        ('trail', 6, np.exp(X / 6) * (X <= 0) * (Y == 0)),
    ],
)
def test_a_blur_is_identified_and_undone(shape, size, kernel):
    photo = data.coffee()
    blurred = cv2.filter2D(photo, -1, kernel / kernel.sum())
    fit = compute_image_statistics(blurred).blur
    # A trail has no zeros in its spectrum, so the photo's own slope passes for part of it.
    assert (fit.blur.shape, fit.blur.size) == (shape, pytest.approx(size, rel=0.4 if shape == 'trail' else 0.15))
    assert psnr(photo, deconvolve_image(blurred, fit)) > psnr(photo, blurred) + 1


def test_a_blur_is_found_under_compression():
    photo, kernel = data.coffee(), (8.5 - np.hypot(Y, X)).clip(0, 1)
    _, saved = cv2.imencode('.jpg', cv2.filter2D(photo, -1, kernel / kernel.sum()), [cv2.IMWRITE_JPEG_QUALITY, 75])
    blurred = cv2.imdecode(saved, cv2.IMREAD_COLOR)
    statistics = compute_image_statistics(blurred)
    assert 'blurred' in statistics.detect_symptoms() and statistics.blur.blur.size == pytest.approx(8, rel=0.1)
    assert psnr(photo, deconvolve_image(blurred, statistics.blur)) > psnr(photo, blurred) + 0.5


def test_shrinking_with_no_noise_changes_nothing():
    assert (shrink_dct_coefficients(PHOTO[:45, :70], 0.0) == PHOTO[:45, :70]).all()


@given(st.sampled_from([1, 2, 17, 130]), st.sampled_from([1, 3, 40, 131]), st.sampled_from([0, 0.05, 1, 300]))
def test_filters_keep_shape_and_type(height, width, scale):
    image = (scale * (PHOTO[:height, :width] + 1.0)).clip(0, 255).astype(np.uint8)
    with np.errstate(divide='raise', invalid='raise', over='raise'):
        statistics = compute_image_statistics(image)
        for symptom in FILTERS:
            filtered = apply_filters(image, statistics, [symptom])
            assert filtered.shape == image.shape and filtered.dtype == np.uint8


def test_evidence_prefers_one_clear_class_to_many_loud_ones():
    clear, ambiguous = (Queries(None, torch.tensor([scores]), None) for scores in ([0.3, 0.01, 0.01], [0.4, 0.3, 0.3]))
    assert compute_purity_weighted_confidence(clear, 3) > compute_purity_weighted_confidence(
        ambiguous, 3
    ) and compute_purity_weighted_confidence(clear, 0) < compute_purity_weighted_confidence(ambiguous, 0)


@pytest.mark.parametrize(('name', 'used'), [('speckle_noise', True), ('contrast', False)])
def test_only_a_denoiser_may_lower_the_best_scores_if_it_lowers_the_rest_more(name, used):
    stream, shifted = MockStream(PHOTO), corrupt(PHOTO, name, 5, 0, 'photo')
    stream.detect = lambda views: [
        build_queries(0.3, 0.1) if torch.equal(view, VIEW(shifted)) else build_queries(0.2, 0.02) for view in views
    ]
    assert (stream.feed(shifted, 8) is not shifted) == used


@pytest.mark.parametrize('name', ['impulse_noise', 'contrast'])
def test_a_helpful_filter_is_adopted_and_clean_images_stay_untouched_for_free(name):
    stream, shifted = MockStream(PHOTO), corrupt(PHOTO, name, 5, 0, 'photo')
    assert psnr(PHOTO, stream.feed(shifted, 1)) > psnr(PHOTO, shifted) + 5  # A clear gain serves its own image.
    stream.feed(shifted, 39)
    assert stream.pass_count <= 40 + 6 + 5 and 'to 40 of 40' in stream.correction.get_notes(stream.counts)[0]
    before = stream.pass_count
    assert stream.feed(PHOTO, 5) is PHOTO and stream.pass_count == before + 5


def test_without_learning_there_is_no_trial_and_a_saved_decision_applies():
    stream, other = MockStream(PHOTO), MockStream(PHOTO)
    assert other.feed(NOISY, 3, learn=False) is NOISY
    adapted = stream.feed(NOISY, 8)
    other.correction.load_state_dict(stream.correction.state_dict())
    assert (other.feed(NOISY, 3, learn=False) == adapted).all() and other.pass_count == 6


def test_a_harmful_filter_is_never_used_and_trials_become_rare():
    stream = MockStream(NOISY, spread=0.2)
    stream.feed(NOISY, 100)
    assert stream.counts['corrected/speckled'] == 0 and stream.pass_count < 125


def test_it_falls_back_when_the_stream_changes_under_the_same_symptoms():
    stream = MockStream(PHOTO)
    assert stream.feed(NOISY, 300) is not NOISY
    stream.preferred_image = NOISY
    assert stream.feed(NOISY, 24) is NOISY and any(
        'Fallbacks from despeckling' in note for note in stream.correction.get_notes(stream.counts)
    )


def test_only_the_named_symptoms_are_treated():
    assert MockStream(PHOTO, symptoms=['flat']).feed(NOISY, 4) is NOISY
    with pytest.raises(InputError, match='foggy'):
        InputCorrection(symptoms=['foggy'])


def test_a_small_gain_keeps_a_filter_that_it_would_not_adopt():
    for first_gains, expected in (([1.0] * 6, True), ([], False)):
        correction = InputCorrection()
        correction.record_results(
            [CorrectionResult([], set(), dict(speckled=value)) for value in first_gains + [0.3, -0.2] * 20]
        )
        assert correction.records['speckled'].adopted == expected
