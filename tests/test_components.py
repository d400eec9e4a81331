"""The adapter's contract with components: composition, stored states, reset, labels and threads."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, SHAPES, adapt, build_adapter, config, draw_shape_images, get_prediction_tensors, pack_batch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmdet_ttaod.datasets.transforms.corruptions import corrupt
from mmdet_ttaod.datasets.vocabulary import Vocabulary
from mmdet_ttaod.engine.config import resolve_adapter_config
from mmdet_ttaod.models.adapter import Adapter
from mmdet_ttaod.models.components import AdaptationComponent
from mmdet_ttaod.utils.errors import InputError

IMAGES = draw_shape_images(8)
NOISY_IMAGES = [corrupt(image, 'impulse_noise', 5, 0, str(index)) for index, image in enumerate(IMAGES)]


def assert_equal_predictions(actual, expected):
    assert_close(get_prediction_tensors(actual), get_prediction_tensors(expected), atol=0, rtol=0)


def write_method(path, base, model):
    path.write_text(
        f"_base_ = [__import__('mmdet_ttaod').config_path('_base_/methods/{base}.py')]\nmodel = {model!r}\n"
    )
    return str(path)


@pytest.mark.parametrize('base', ['auto', 'ttaod'])
def test_the_manuals_method_combines_and_is_saved_resumed_and_reset(owl, base, tmp_path):
    source = re.search(
        r'```python\n(# class_bias\.py\n.*?)```', (ROOT / 'docs/architecture.md').read_text(), re.DOTALL
    )[1]
    assert source.count('\n') < 60 and 'methods/auto.py' in source
    (tmp_path / 'class_bias.py').write_text(source.replace('methods/auto.py', f'methods/{base}.py'))
    adapter, resumed = (build_adapter(owl, str(tmp_path / 'class_bias.py')) for _ in range(2))
    first = adapt(adapter, IMAGES[:4])
    component = adapter.components.class_bias
    assert component.bias.any() and component.class_counts.sum() > 0 and adapter.counts['steps'] == 2
    adapter.save_state(tmp_path / 'state')
    resumed.load_state(tmp_path / 'state')
    later = adapt(adapter, IMAGES[4:])
    assert_equal_predictions(adapt(resumed, IMAGES[4:]), later)
    without = adapt(build_adapter(owl, base), IMAGES)
    assert not torch.equal(later[0].pred_instances.scores, without[4].pred_instances.scores)
    adapter.reset_state()
    assert not component.bias.any() and not component.class_counts.any()
    assert_equal_predictions(adapt(adapter, IMAGES[:4]), first)


class Recorder(AdaptationComponent):
    """Has a growing buffer and a plain attribute, and changes the detector's weights in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer('history', torch.zeros(0))
        self.field_names = set()

    def predict(self, batch, predict_next):
        self.field_names |= set(batch[0].all_keys())
        return predict_next(batch)

    def update_state(self, batch):
        self.field_names |= set(batch[0].all_keys())
        self.history = torch.cat([self.history, batch[0].pred_instances.scores[:1]])
        self.adapter.detector.net.layer_norm.bias.data += 0.1
        return dict(recorded=1)


def test_reset_undoes_changes_to_attributes_and_detector_weights(owl, tmp_path):
    adapter = build_adapter(owl, recorder=dict(type=Recorder))
    first = adapt(adapter, IMAGES[:4])
    adapter.save_state(tmp_path / 'state')
    adapter.components.pseudo_labels.threshold = 1.0
    adapter.reset_state()
    assert not adapter.components.recorder.field_names
    assert_equal_predictions(adapt(adapter, IMAGES[:4]), first)
    adapter.load_state(tmp_path / 'state')
    assert adapter.components.recorder.history.tolist() == [first[index].pred_instances.scores[0] for index in (0, 2)]


def test_ground_truth_reaches_the_outputs_and_no_component(owl):
    adapter = build_adapter(owl, 'frozen', recorder=dict(type=Recorder))
    data = pack_batch(adapter, IMAGES[:1])
    data['data_samples'][0].gt_instances = data['data_samples'][0].ignored_instances = InstanceData(
        labels=torch.ones(1)
    )
    data['data_samples'][0].set_metainfo(dict(instances=[dict(bbox_label=1)]))
    outputs = adapter.test_step(data)
    assert adapter.adapt_step(outputs)['recorded'] == 1
    labels, seen = {'gt_instances', 'ignored_instances', 'instances'}, adapter.components.recorder.field_names
    assert 'inputs' in seen and not seen & labels and labels <= outputs[0].to_dict().keys()
    assert not {'image', 'original_image', 'inputs'} & outputs[0].to_dict().keys()


def test_threads_share_one_detector(gdino):
    detector = build_adapter(gdino, 'frozen').detector

    def run_stream(method, classes):
        adapter = MODELS.build({**resolve_adapter_config(config(detector=gdino, method=method)), 'detector': detector})
        adapter.reset_state(Vocabulary.from_names(classes))
        return adapt(adapter, IMAGES)

    streams = [('ttaod', 'mean-teacher'), (SHAPES, ['cat', 'dog', 'traffic light'])]
    expected = list(map(run_stream, *streams))
    with ThreadPoolExecutor(2) as pool:
        for actual, alone in zip(pool.map(run_stream, *streams), expected, strict=True):
            assert_equal_predictions(actual, alone)


@pytest.mark.parametrize(
    ('saved', 'loaded'), [('mean-teacher', 'tent'), ('tent', 'mean-teacher'), ('ttaod', 'auto'), ('frozen', 'auto')]
)
def test_a_state_of_another_method_is_refused_and_changes_nothing(owl, saved, loaded, tmp_path):
    source, adapter, reference = (build_adapter(owl, method, batch_size=2) for method in (saved, loaded, loaded))
    for each in (source, adapter, reference):
        adapt(each, IMAGES[:2])
    source.save_state(tmp_path / 'state')
    with pytest.raises(InputError, match='another method'):
        adapter.load_state(tmp_path / 'state')
    assert_equal_predictions(adapt(adapter, IMAGES[2:4]), adapt(reference, IMAGES[2:4]))


@pytest.mark.parametrize('change', ['classes', 'weights'])
def test_filter_statistics_survive_other_classes_and_weights(owl, change, tmp_path):
    for method in ('auto', 'ttaod'):
        source = build_adapter(owl, method)
        adapt(source, NOISY_IMAGES)
        source.save_state(tmp_path / method)
    auto, prompted = (
        build_adapter(owl, name, ['cat'] if change == 'classes' else SHAPES) for name in ('auto', 'ttaod')
    )
    for adapter in (auto, prompted) if change == 'weights' else ():
        adapter.detector.net.layer_norm.bias += 0.1
    auto.load_state(tmp_path / 'auto')
    assert auto.components.correction.records['speckled'].images == len(NOISY_IMAGES)
    assert len(adapt(auto, NOISY_IMAGES[:2])) == auto.get_summary()['images'] == 2
    with pytest.raises(InputError, match='another vocabulary' if change == 'classes' else 'another fingerprint'):
        prompted.load_state(tmp_path / 'ttaod')


def test_an_inheriting_method_keeps_the_settings_of_benchmark_and_detector(tmp_path):
    method = write_method(tmp_path / 'mine.py', 'ttaod', dict(visual_prompts=dict(count=3), text_prompts=dict(lr=0.5)))
    assert resolve_adapter_config(config('ttaod/pascal_c.py', method=method)).enhancement.alpha == 5
    model = resolve_adapter_config(config(method=method, detector='owlvit-b32'))
    assert (model.visual_prompts.count, model.visual_prompts.lr, model.text_prompts.lr) == (3, 0.02, 0.5)


def test_the_method_argument_takes_overrides(owl):
    adapter = Adapter(build_adapter(owl, 'frozen').detector, 'auto', correction=dict(margin=0.5))
    assert (adapter.components.correction.margin, adapter.components.correction.window) == (0.5, 32)


def test_worker_preprocessing_changes_no_prediction(owl):
    adapter, outputs = build_adapter(owl, 'auto', correction=dict(margin=-10)), []
    preprocess = adapter.components.correction.get_preprocessor()
    for view in (False, None, adapter.test_view):  # lazily, as beside a CPU, as beside a GPU
        data = pack_batch(adapter, NOISY_IMAGES[:2])
        for sample in data['data_samples'] if view is not False else ():
            preprocess.func(preprocess.args[0], view, sample)
        outputs.append(adapter.test_step(data))
    assert outputs[2][0].filtered_copies and outputs[2][0].correction.treated
    assert_equal_predictions(outputs[1], outputs[0])
    assert_equal_predictions(outputs[2], outputs[0])
