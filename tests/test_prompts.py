"""Prompts, the teacher, and the order of predicting and learning."""

import copy

import pytest
import torch
from helpers import (
    SHAPES,
    adapt,
    apply_prompts,
    build_adapter,
    config,
    draw_shape_images,
    get_prediction_tensors,
    pack_batch,
)
from torch.testing import assert_close

from mmdet_ttaod.datasets.vocabulary import Vocabulary
from mmdet_ttaod.engine.config import resolve_adapter_config
from mmdet_ttaod.structures.detections import Detections, Prompts
from mmdet_ttaod.utils.errors import InputError

IMAGES = draw_shape_images(6)


def test_both_prompts_learn_and_nothing_else_changes(any_detector):
    adapter = build_adapter(any_detector)
    before = copy.deepcopy(adapter.detector.net.state_dict())
    adapt(adapter, IMAGES)
    assert adapter.counts['steps'] == 3 and adapter.components.memory.get_instances()
    for values in (adapter.components.teacher.student, adapter.get_teacher_values()):
        assert values['text_prompts']['offset'].abs().max() > 0
        for tokens in values['visual_prompts'].values():
            assert torch.pdist(tokens).min() > 0, 'the tokens started equal and must come apart'
    assert_close(adapter.detector.net.state_dict(), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in adapter.detector.net.parameters())
    assert not any(module.training for module in adapter.detector.modules())


def test_warm_start_is_the_first_images_mean_input_token(gdino):
    adapter = build_adapter(gdino, visual_prompts=dict(lr=0.0))
    adapt(adapter, IMAGES[:2])
    means, backbone = [], adapter.detector.net.backbone
    for stage in backbone.stages:
        for block in stage.blocks:
            block.register_forward_pre_hook(lambda _, inputs: means.append(inputs[0][0].mean(0).repeat(10, 1)))
    backbone(adapter.detector._normalize(adapter.test_view(IMAGES[0]))[None])
    assert_close(list(adapter.get_teacher_values()['visual_prompts'].values()), means, atol=1e-4, rtol=1e-4)


def test_teacher_is_the_moving_average(owl):
    adapter = build_adapter(owl, teacher=dict(momentum=0.9))
    adapt(adapter, IMAGES[:2])
    before = adapter.get_teacher_values()['visual_prompts']['0'].clone()
    adapt(adapter, IMAGES[2:4])
    student = adapter.components.teacher.student['visual_prompts']['0']
    assert not torch.allclose(before, student)
    assert_close(adapter.get_teacher_values()['visual_prompts']['0'], 0.9 * before + 0.1 * student)


def test_a_start_weight_makes_the_teacher_the_mean_of_all_students(owl, tmp_path):
    settings = dict(teacher=dict(momentum=1, start_weight=2))
    adapter = build_adapter(owl, **settings)
    students = [adapter.detector.compute_token_means(adapter.test_view(IMAGES[0]))[0].repeat(10, 1)] * 2
    for _ in range(3):
        adapt(adapter, IMAGES[:2])
        students.append(adapter.components.teacher.student['visual_prompts']['0'].detach().clone())
        adapter.save_state(tmp_path / 'state')  # The count of steps must survive this.
        adapter = build_adapter(owl, **settings)
        adapter.load_state(tmp_path / 'state', resume=True)
    assert adapter.counts['steps'] == 3
    assert_close(adapter.get_teacher_values()['visual_prompts']['0'], torch.stack(students).mean(0))


@pytest.mark.parametrize('method', ['ttaod', 'ttaod-skip', 'mean-teacher', 'tent'])
@pytest.mark.parametrize('family', ['owl', 'gdino'])
def test_an_image_is_predicted_before_it_is_learned_from(request, family, method):
    detector = request.getfixturevalue(family)
    frozen = adapt(build_adapter(detector, 'frozen', batch_size=2), IMAGES[:4])
    adapter = build_adapter(detector, method, batch_size=2, enhancement=None)
    adapted = adapt(adapter, IMAGES[:4])
    assert_close(get_prediction_tensors(adapted[:2]), get_prediction_tensors(frozen[:2]), atol=1e-5, rtol=0)
    assert not torch.equal(adapted[2].pred_instances.scores, frozen[2].pred_instances.scores)
    data = pack_batch(adapter, IMAGES[2:4])
    assert_close(
        get_prediction_tensors(adapter.predict_frozen(data)), get_prediction_tensors(frozen[2:]), atol=0, rtol=0
    )


def test_reset_repeats_a_run_with_the_same_seed_only(gdino):
    adapter, runs = build_adapter(gdino), []
    for seed in (0, 1, 0):
        adapter.reset_state(Vocabulary.from_names(SHAPES), seed)
        torch.manual_seed(len(runs))
        outside = torch.get_rng_state()
        runs.append(adapt(adapter, IMAGES))
        assert torch.equal(torch.get_rng_state(), outside)
    assert_close(get_prediction_tensors(runs[0]), get_prediction_tensors(runs[2]), atol=0, rtol=0)
    assert not torch.equal(runs[0][-1].pred_instances.scores, runs[1][-1].pred_instances.scores)


def test_batch_without_pseudo_labels_takes_no_step(owl):
    adapter = build_adapter(owl, pseudo_labels=dict(threshold=1.0))
    adapt(adapter, IMAGES)
    assert adapter.counts['steps'] == 0 and not adapter.components.teacher.student['text_prompts']['offset'].any()


@pytest.mark.parametrize('fault', ['outputs', 'loss', 'gradient'])
def test_a_non_finite_step_is_counted_and_changes_nothing(any_detector, fault, monkeypatch):
    adapter = build_adapter(any_detector)
    adapt(adapter, IMAGES[:2])
    before, loss = copy.deepcopy(adapter.components.teacher.state_dict()), adapter.detector.compute_target_losses
    detector = adapter.detector
    faults = dict(
        outputs=lambda *inputs: apply_prompts(detector, Prompts(detector.prompts.text * torch.nan), loss, *inputs),
        loss=lambda *inputs: dict(loss(*inputs), extra=torch.tensor(torch.inf)),
        gradient=lambda *inputs: dict(loss(*inputs), extra=(detector.prompts.text * 0).sqrt().sum()),
    )
    with monkeypatch.context() as patch:
        patch.setattr(adapter.detector, 'compute_target_losses', faults[fault])
        adapt(adapter, IMAGES[2:4])
    assert_close(adapter.components.teacher.state_dict(), before, atol=0, rtol=0)
    adapt(adapter, IMAGES[4:])
    assert (adapter.get_summary()['non_finite_steps'], adapter.get_summary()['steps']) == (1, 2)


def test_a_vocabulary_beyond_one_caption_predicts_and_adapts(gdino):
    classes = [f'n{index}' for index in range(365)]
    adapter = build_adapter(gdino, classes=classes, detector=dict(max_detections=50))
    detector, view = adapter.detector, adapter.test_view(IMAGES[0])
    assert len(detector.captions) > 4 and all(caption.tokens.shape[1] <= 256 for caption in detector.captions)
    scores = detector([view])[0].scores
    assert scores.isfinite().all() and (scores.amax(0) > 0).all()
    offset = torch.zeros(detector.text_prompt_shape, requires_grad=True)
    target = Detections.from_ground_truth(torch.tensor([[0.1, 0.1, 0.6, 0.6]]), torch.tensor([364]))
    apply_prompts(detector, Prompts(offset), detector.compute_total_loss, [view], [target]).backward()
    last = detector.captions[-1]
    assert offset.grad[-last.tokens.shape[1] :].any()
    adapt(adapter, IMAGES[:2])
    assert adapter.counts['steps'] == 1
    detector.set_classes(classes[last.first_class :])
    assert_close(detector([view])[0].scores, scores[-12:, last.first_class :])


def test_skipping_adapts_periodically_and_on_a_confidence_change(owl):
    skipping = build_adapter(owl, 'ttaod-skip', skipping=dict(first_batches=5)).components.skipping.observe_confidence
    settled = [skipping(0.5) for _ in range(60)]
    assert [number for number, should_adapt in enumerate(settled, 1) if should_adapt] == [
        1,
        2,
        3,
        4,
        5,
        10,
        20,
        30,
        40,
        50,
        60,
    ]
    assert all([skipping(0.1) for _ in range(9)][2:])


def test_settings_apply_in_order():
    def model(**fields):
        return resolve_adapter_config(config('ttaod/pascal_c.py', **fields))

    assert resolve_adapter_config(config(method='ttaod')).enhancement.alpha == 1
    assert model().enhancement.alpha == model(method='ttaod-skip').enhancement.alpha == 5
    assert model(detector='owlvit-b32').enhancement.alpha < 5
    assert model(detector='owlvit-b32', model=dict(enhancement=dict(alpha=9))).enhancement.alpha == 9
    assert 'enhancement' not in model(method='frozen')


@pytest.mark.parametrize(
    ('model', 'cause'),
    [
        (dict(memory=None), 'needs the component memory'),
        (dict(teacher=dict(momentum=2)), 'momentum'),
        (dict(teacher=dict(start_weight=-1)), 'start_weight'),
        (dict(batch_size=0), 'batch size'),
    ],
)
def test_invalid_config_raises(owl, model, cause):
    with pytest.raises(InputError, match=cause):
        build_adapter(owl, **model)


def test_an_image_with_fewer_tokens_than_queries_has_a_loss(gdino):
    detector = build_adapter(gdino, 'frozen').detector
    images = [torch.full((3, 16, 16), 99, dtype=torch.uint8)] * 2
    target = Detections.from_ground_truth(torch.tensor([[0.1, 0.1, 0.6, 0.6]]), torch.tensor([1]))
    assert (
        len(detector(images)[0].boxes) < detector.net.num_queries
        and detector.compute_total_loss(images, [target] * 2).isfinite()
    )
