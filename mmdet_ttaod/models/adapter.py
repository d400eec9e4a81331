"""A detector together with the components of an adaptation method."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from math import isnan
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import DefaultScope
from mmengine.model import BaseModel
from torch import Tensor, nn

from ..datasets.transforms.views import View
from ..datasets.vocabulary import Vocabulary
from ..structures.detections import Detections, Queries
from ..structures.objects import select_objects
from ..structures.samples import AdaptationSample, copy_sample
from ..utils.communication import LocalCommunicator
from ..utils.config import resolve_method
from ..utils.errors import require, require_choice
from ..utils.randomness import seed_random_state
from ..utils.storage import PathLike
from . import state_file
from .components.base import AdaptationComponent, Batch, PredictFunction, Values
from .components.mean_teacher import MeanTeacher
from .components.memory.instance_memory import InstanceMemory
from .components.score_scale import LabelThreshold
from .detectors import build_detector
from .stock_samples import read_vocabulary, set_predictions, unpack_sample

Component = TypeVar('Component', bound=AdaptationComponent)
_SUMMARY_COUNTS = 'images batches passes steps non_finite_steps skipped_batches pseudo_labels hallucinated'
_DETECTOR_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


@MODELS.register_module()
class Adapter(BaseModel):
    """For each batch, call `test_step`, which changes nothing, and pass its result to `adapt_step`.

    Args:
        detector: A detector wrapper, the config of one, or the model config of any mmdet detector.
        method: The name or path of a method file, whose components `components` then override.
        batch_size: Images for each step in our own loop. A stock runner's data loader sets its own.
        components: The config of an `AdaptationComponent` under any name. None leaves that component out.
    """

    def __init__(self, detector: Any, method: str | None = None, batch_size: int = 4, **components: Any) -> None:
        super().__init__()
        if method:
            components = resolve_method(method, overrides=components)
            batch_size = components.pop('batch_size', batch_size)
        require(batch_size >= 1, f'The batch size must be >= 1; got batch_size={batch_size}.')
        with DefaultScope.overwrite_default_scope('mmdet'):
            built = {name: _build_component(name, config) for name, config in components.items() if config}
            self.detector = build_detector(detector)
            self.batch_size, self.test_view = batch_size, View([self.detector.resize])
            self.communicator = LocalCommunicator()
            self._attach_components(built)
        # A stock runner wraps the model in DistributedDataParallel, which refuses one without trainable parameters.
        self.placeholder = nn.Parameter(torch.zeros(1, device=self.detector.device))
        self.vocabulary: Vocabulary = None  # type: ignore[assignment]
        self.seed, self._has_fixed_vocabulary = 0, False
        self._detector_snapshot: dict[str, Tensor] | None = None
        if any(not type(component).__module__.startswith('mmdet_ttaod.') for component in built.values()):
            self.snapshot_detector()
        self._initial_attributes = self._copy_attributes({name: vars(item) for name, item in self.components.items()})
        self._reset_counts()

    def _attach_components(self, components: dict[str, AdaptationComponent]) -> None:
        if not any(isinstance(component, MeanTeacher) for component in components.values()):
            components['teacher'] = MeanTeacher(momentum=0.0, weight_decay=0.0)
        components.setdefault('label_threshold', LabelThreshold())
        self.components: Any = nn.ModuleDict(dict(sorted(components.items(), key=lambda item: item[1].priority)))
        for component in components.values():
            object.__setattr__(component, 'adapter', self)  # not as a submodule
        for name in [name for name, component in components.items() if not component.is_used()]:
            del self.components[name]
        for name in self.components:
            components[name].setup()
        self.components.to(self.detector.device).eval()

    def _copy_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        shared = (self, *self.detector.modules(), *self.components.values())
        return deepcopy(attributes, {id(module): module for module in shared})

    def find_component(self, component_type: type[Component]) -> Component | None:
        return next((item for item in self.components.values() if isinstance(item, component_type)), None)

    def get_trainable_components(self) -> dict[str, AdaptationComponent]:
        return {name: component for name, component in self.components.items() if component.is_trainable()}

    def get_teacher_values(self) -> dict[str, Values]:
        return {name: values for name, component in self.components.items() if (values := component.get_values())}

    @contextmanager
    def apply_values(self, values: Mapping[str, Values], is_student: bool = False) -> Iterator[None]:
        """Computes with these values of the trainable components, by component name."""
        with ExitStack() as stack:
            for name, of_component in values.items():
                stack.enter_context(self.components[name].apply_values(of_component, is_student))
            yield

    @contextmanager
    def acquire_detector(self) -> Iterator[None]:
        """Locks the detector, which adapters in other threads may share, and sets this adapter's classes."""
        # A caller's inference mode would forbid the student's gradients.
        with _DETECTOR_LOCKS.setdefault(self.detector, RLock()), torch.inference_mode(False), torch.no_grad():
            self.detector.set_classes(self.vocabulary.texts)
            yield

    def reset_state(self, vocabulary: Vocabulary | None = None, seed: int | None = None) -> None:
        """Starts a stream: every component returns to its initial attributes, with these classes and this seed."""
        self._has_fixed_vocabulary |= vocabulary is not None
        self.vocabulary, self.seed = vocabulary or self.vocabulary, self.seed if seed is None else seed
        self._reset_counts()
        for name, attributes in self._copy_attributes(self._initial_attributes).items():
            vars(self.components[name]).clear()
            vars(self.components[name]).update(attributes)
        self.components.to(self.detector.device)  # A stock runner moves the detector after the adapter is built.
        if self.vocabulary:
            with self.acquire_detector():
                for name, value in self.detector.net.state_dict().items() if self._detector_snapshot else ():
                    if not torch.equal(value.cpu(), initial := self._detector_snapshot[name]):  # type: ignore[index]
                        value.copy_(initial)
                for component in self.components.values():
                    component.reset_state()

    def _reset_counts(self) -> None:
        self.counts: Counter[str] = Counter()  # of this run
        self.batch_index = 0  # within the state's whole history; it seeds each step
        self.should_adapt, self._is_state_updated = True, False

    def snapshot_detector(self) -> None:
        """Keeps a CPU copy of the detector's weights, so that `reset_state` undoes in-place changes to them."""
        self._detector_snapshot = {
            name: item.to('cpu', copy=True) for name, item in self.detector.net.state_dict().items()
        }

    def get_sample_preprocessor(self) -> Callable[[AdaptationSample], None]:
        """A picklable function with which loader workers precompute fields of a sample from `pack_image`."""
        return partial(_preprocess_sample, [item.get_preprocessor() for item in self.components.values()])

    def test_step(self, data: dict[str, Any], explore: bool = True) -> list[AdaptationSample]:
        """Predicts with the current state.

        Args:
            data: (3, H, W) uint8 BGR `inputs` and their `data_samples`, as an mmdet data loader gives them.
            explore: Whether components may spend passes on trials, which only `adapt_step` would profit from.

        Returns:
            A copy of each sample with `pred_instances`, in the original image's pixels and on the CPU.
        """
        return self._predict_samples(data, list(self.components.values()), self.predict_teacher, explore)

    val_step = test_step

    def predict_frozen(self, data: dict[str, Any]) -> list[AdaptationSample]:
        """`test_step` of the detector alone."""
        return self._predict_samples(data, [], self.detector.predict_queries, False)

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = 'predict') -> Any:
        require_choice('Adapter mode', mode, ('predict',))
        return self.test_step(dict(inputs=inputs, data_samples=data_samples))

    def predict_teacher(self, inputs: Sequence[Tensor]) -> list[Queries]:
        """The detector's queries for (3, H, W) uint8 RGB inputs, with the teacher's values and no component."""
        with self.apply_values(self.get_teacher_values()):
            return self.detector.predict_queries(inputs) if inputs else []

    def _predict_samples(
        self, data: dict[str, Any], components: list[Any], predict_inputs: Callable[..., list[Queries]], explore: bool
    ) -> list[AdaptationSample]:
        if not len(data['inputs']):
            return []
        if (
            not self._has_fixed_vocabulary
            and (vocabulary := read_vocabulary(self, data['data_samples'])) != self.vocabulary
        ):
            self.vocabulary = vocabulary
            self.reset_state()
        predict: PredictFunction = lambda batch: predict_inputs([sample.inputs for sample in batch])  # noqa: E731
        for component in reversed(components):
            predict = partial(component.predict, predict_next=predict)
        with self.acquire_detector():
            pairs = zip(data['inputs'], data['data_samples'], strict=True)
            batch = [unpack_sample(inputs, sample, self.detector.device, explore) for inputs, sample in pairs]
            for sample, queries, source in zip(batch, predict(batch), data['data_samples'], strict=True):
                sample.queries = queries
                detections = self.detector.select_detections(queries)
                set_predictions(sample, detections, self.vocabulary.names, source, self.detector.box_end_offset)
        return batch

    def adapt_step(self, data_samples: Sequence[DetDataSample], stage: str | None = None) -> dict[str, float]:
        """Adapts to the samples that `test_step` returned. Components see them without ground truth.

        Args:
            stage: 'update_state' for the memories and statistics, 'optimize' for the rest of the step, None for both.

        Returns:
            The counts of this call, summed over the ranks that share the stream, and the `loss` if there was one.
        """
        require_choice('adaptation stage', stage or 'optimize', ('update_state', 'optimize'))
        batch, local_counts, shared_counts = [copy_sample(sample) for sample in data_samples], Counter[str](), {}
        with self.acquire_detector():
            if stage == 'update_state' or not self._is_state_updated:
                self.should_adapt = True
                with self._seed_stage('label'):
                    for component in self.components.values():
                        local_counts.update(component.update_state(batch) or {})
            self._is_state_updated = stage == 'update_state'
            if not self._is_state_updated:
                shared_counts = self._optimize(batch)
                hallucinated = sum('hallucination' in sample for sample in batch)
                local_counts.update(images=len(batch), passes=len(batch), hallucinated=hallucinated)
                self.batch_index += 1
        for sample, copy in zip(data_samples, batch, strict=True):
            sample.set_data(dict(copy.items()))
        counts: Any = Counter(shared_counts)
        for of_rank in self.communicator.gather(local_counts):
            counts.update({name: value if isinstance(value, int) else float(value) for name, value in of_rank.items()})
        self.counts.update({name: value for name, value in counts.items() if name != 'loss'})
        return dict(counts)

    def _optimize(self, batch: Batch) -> dict[str, float]:
        counts: dict[str, float] = dict(batches=1, skipped_batches=int(not self.should_adapt))
        if self.should_adapt and (teacher := self.find_component(MeanTeacher)):
            with self._seed_stage('step'), self.detector.enable_training_layers():
                components = self.components.values()
                loss = teacher.step(
                    lambda: [term for item in components for term in item.compute_losses(batch).values()]
                )
            if loss is not None:
                counts |= {'loss': loss, 'non_finite_steps' if isnan(loss) else 'steps': 1}
        return counts

    def _seed_stage(self, stage: str) -> Any:
        return seed_random_state(
            self.seed, self.batch_index, self.communicator.rank, stage, device=self.detector.device
        )

    def select_labels(
        self, sample: AdaptationSample, threshold: float | None = None, nms_iou: float | None = None
    ) -> Detections:
        """One box and one class for each object of a predicted sample, normalized and on the CPU.

        The default `threshold` follows the stream's scores.
        """
        if threshold is None:
            threshold = self.components.label_threshold.compute_threshold(sample.queries)
        return select_objects(sample.queries, threshold, nms_iou)

    def get_summary(self) -> dict[str, Any]:
        """What this run has adapted, as counts and as `notes` in plain words."""
        memory = self.find_component(InstanceMemory)
        return {name: self.counts[name] for name in _SUMMARY_COUNTS.split()} | dict(
            remembered=len(memory.get_instances()) if memory else 0,
            notes=[
                note for component in reversed(self.components.values()) for note in component.get_notes(self.counts)
            ],
        )

    @property
    def has_pixels(self) -> bool:
        """Whether a saved state holds crops of the stream's images."""
        return self.find_component(InstanceMemory) is not None

    def save_state(self, path: PathLike, **extras: Any) -> None:
        state_file.save_state(self, path, extras)

    def load_state(self, path: PathLike, resume: bool = False) -> dict[str, Any]:
        """Returns the `extras` of `save_state`. `resume` also restores the run's counts. A refusal changes nothing."""
        return state_file.load_state(self, path, resume)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + 'placeholder' not in state_dict:  # A stock runner's `load_from` is the detector's own checkpoint.
            self.detector.load_weights(
                {name.removeprefix(prefix): item for name, item in state_dict.items()}, 'load_from'
            )
            state_dict.clear()
            state_dict.update(self.state_dict(prefix=prefix))
            if self._detector_snapshot:
                self.snapshot_detector()
        super()._load_from_state_dict(state_dict, prefix, *args)


def _build_component(name: str, config: Any) -> AdaptationComponent:
    require(
        isinstance(config, AdaptationComponent) or (isinstance(config, Mapping) and 'type' in config),
        f'model.{name}={config} has no type, and the method has no component of that name.',
    )
    component = config if isinstance(config, AdaptationComponent) else MODELS.build(config)
    require(
        isinstance(component, AdaptationComponent),
        f'model.{name} is a {type(component).__name__}, which does not inherit AdaptationComponent.',
    )
    return component


def _preprocess_sample(preprocessors: Sequence[Callable[..., None] | None], sample: AdaptationSample) -> None:
    for preprocessor in filter(None, preprocessors):
        preprocessor(sample)
