"""Exports a detector to ONNX with its classes, merged tasks and learned prompts built in."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mmdet.registry import MODELS
from mmengine import Config
from skimage import data
from torch import Tensor

from ..datasets.transforms.views import View
from ..engine.config import check_stored_detector_name, override_config, resolve_detector_config
from ..engine.vocabulary import check_classes, resolve_vocabulary
from ..models.detectors import BaseDetectorWrapper
from ..models.detectors.export_graphs import GRAPH_CLASSES
from ..models.state_file import read_state
from ..structures.detections import Prompts
from ..utils.errors import format_truncated_list, require
from ..utils.storage import PathLike, check_overwritable

_EXPORTABLE_COMPONENTS = ('text_prompts', 'visual_prompts', 'weights')
_IGNORED_COMPONENTS = ('teacher', 'skipping', 'label_threshold')  # They change no score and no box.


class ExportResult(NamedTuple):
    exported_components: list[str]  # the components of the state that are built in
    omitted_components: list[str]  # those that affect predictions and are not
    differences: Tensor  # (Q,), each query's largest difference between ONNX Runtime and the detector on a test photo


def export_onnx(
    classes: Sequence[str],
    out: PathLike,
    *,
    prompts: Mapping[str, str] | None = None,
    checkpoint: PathLike | None = None,
    state: PathLike | None = None,
    config: str | Config = 'ttaod/own_data.py',
    **fields: Any,
) -> ExportResult:
    """Writes OWL-ViT or Grounding DINO as an fp32 ONNX model without its text encoder.

    Args:
        classes: The class names, in the order of the model's score columns.
        out: The output file. An existing file is replaced only if it is an earlier export.
        prompts: The text that the detector reads in place of a class name.
        checkpoint: Other weights, such as a merged checkpoint.
        state: An adaptation state, whose learned prompts and weights are built in.
        config: The config to start from.
        fields: Any other field of it, such as `detector`.
    """
    is_installed = find_spec('onnx') and find_spec('onnxruntime')
    require(is_installed, 'Export needs onnx and onnxruntime. In a clone, run: pip install ".[export]"')
    from ..models.detectors.onnx_file import is_exported_model, write_onnx

    check_overwritable(out, is_exported_model)
    cfg = override_config(config, dict(fields, load_from=checkpoint, device='cpu', precision='fp32'))
    tree = read_state(state) if state else dict(components={})
    if state and not cfg.detector:
        cfg.detector = check_stored_detector_name(tree['identity']['detector'], state)
    settings = resolve_detector_config(cfg)
    require(
        MODELS.get(settings.type) in GRAPH_CLASSES,
        f'Only OWL-ViT and Grounding DINO can be exported; {settings.name} is a {settings.type}.',
    )
    check_classes(cfg, classes, prompts, settings)
    detector = MODELS.build(settings)
    vocabulary = resolve_vocabulary(cfg, classes, prompts, detector)
    detector.set_classes(vocabulary.texts)

    components = tree['components']
    values = {name: components[name]['_extra_state'] for name in _EXPORTABLE_COMPONENTS if name in components}
    values = {name: tensors for name, tensors in values.items() if tensors}  # empty until the first batch
    if values:
        _check_identity(tree['identity'], detector, state)
    learned_prompts = Prompts(
        values.get('text_prompts', {}).get('offset'), list(values.get('visual_prompts', {}).values()) or None
    )
    metadata = dict(detector=detector.name, classes=vocabulary.names, resize=dict(detector.resize))
    with detector.use_weights(values.get('weights', {})):
        differences = write_onnx(detector, learned_prompts, View([detector.resize])(data.coffee()), Path(out), metadata)
    omitted = [name for name in components if name not in (*_EXPORTABLE_COMPONENTS, *_IGNORED_COMPONENTS)]
    return ExportResult(list(values), omitted, differences)


def _check_identity(identity: Mapping[str, Any], detector: BaseDetectorWrapper, state: PathLike | None) -> None:
    require(
        identity['fingerprint'] == detector.fingerprint,
        f'{state} was learned with other weights ({identity["detector"]}, {identity["fingerprint"]}) than those loaded '
        f'({detector.name}, {detector.fingerprint}). Give the --detector and --checkpoint of the run that saved it.',
    )
    require(
        identity['vocabulary'] == list(detector.texts),
        f'{state} was learned with the class texts {format_truncated_list(identity["vocabulary"], 6)}, not '
        f'{format_truncated_list(detector.texts, 6)}. Give the --classes and --prompt of the run that saved it.',
    )
