"""The runner of `ttaod test`. mmdet's own `tools/test.py` finds it through the config's `runner_type`."""

from copy import deepcopy
from datetime import timedelta
from pathlib import Path
from typing import Any

from mmdet.registry import RUNNERS
from mmengine import Config, ConfigDict, DefaultScope
from mmengine.dist import barrier, init_dist, is_distributed
from mmengine.evaluator import Evaluator
from torch import distributed

from ..evaluation.summary import RESULTS, SCORES
from ..evaluation.tables import METRIC_NAMES
from ..ops.hardware import choose_device
from ..utils.communication import DistributedCommunicator
from ..utils.errors import require_choice
from ..utils.storage import check_overwritable, read_json
from .config import resolve_adapter_config
from .hooks.pictures import REPORT_PICTURES
from .loop import PROGRESS, SNAPSHOT
from .results import dump_predictions, is_prediction_dump, print_results, write_results_file
from .scored_stream import PREDICTIONS, ScoredStream
from .stream_runner import StreamRunner, copy_config
from .streams import plan_streams
from .work_dir import WorkDirectory, get_default_work_dir, read_settings

_RANK_TIMEOUT = timedelta(days=7)  # Ranks that take whole streams may finish days apart.
_RECORDED_FIELDS = 'method data suite corruption severity corruption_jpeg_quality protocol limit seed baseline'


@RUNNERS.register_module()
class AdaptationRunner(StreamRunner):
    def __init__(self, cfg: Config) -> None:
        require_choice('value of ranks:', cfg.ranks, ('spread', 'share'))
        require_choice('metric', cfg.metric, METRIC_NAMES)
        cfg = copy_config(cfg)
        cfg.work_dir = str(self.resolve_work_dir(cfg))
        if 'batch_size' in cfg.test_dataloader:
            cfg.model.setdefault('batch_size', cfg.test_dataloader.batch_size)
        model = resolve_adapter_config(cfg)
        stored = read_settings(Path(cfg.work_dir)) if cfg.resume else {}
        if 'data_digests' in stored and 'fingerprint' not in stored:
            # A run of version 0.1 keeps the VOC offset, the suite's prompts and the components that it started with.
            cfg.data.voc_offset, cfg.suite = 0, stored['suite']
            model = ConfigDict({name: value for name, value in model.items() if name in stored['model']})
            if 'center_crop' in (model.get('memory') or {}).get('encoder', {}):
                model.memory.encoder.center_crop = False
        with DefaultScope.overwrite_default_scope('mmdet'):
            plans = plan_streams(cfg)
        self.domains = [domain for plan in plans for domain in plan.domains]
        self._initialize_ranks(cfg)
        names = (PREDICTIONS, SCORES, *REPORT_PICTURES)
        directory = WorkDirectory(
            Path(cfg.work_dir),
            cfg.resume,
            settings_key='data_digests',
            result_name=RESULTS,
            progress_patterns=(f'{PROGRESS}/**/{SNAPSHOT}', f'*/{SCORES}', f'seed-*/*/{SCORES}'),
            output_names=[PROGRESS, *(f'{domain.directory}/{name}' for domain in self.domains for name in names)],
        )
        super().__init__(cfg, model, directory, self.domains[0].seed)
        if cfg.ranks == 'share' and self.distributed:
            self.model.communicator = DistributedCommunicator()
        self._resolve_classes()
        build_evaluator = self._build_user_evaluator if cfg.test_evaluator else None
        if build_evaluator:
            build_evaluator()  # An invalid config fails now, not after the first stream.
        self.streams = [
            ScoredStream(*plan, directory.path, cfg.baseline, cfg.get('max_detections'), build_evaluator)
            for plan in plans
        ]
        self.settings |= {key: cfg.get(key) for key in _RECORDED_FIELDS.split()} | dict(
            dataset=cfg.test_dataloader.get('dataset'),
            class_texts=list(dict.fromkeys(domain.vocabulary.texts for domain in self.domains)),
            ranks_sharing=self.model.communicator.count,
            data_digests={domain.name: domain.dataset.digest for domain in self.domains},
        )

    @classmethod
    def from_cfg(cls, cfg: Config) -> 'AdaptationRunner':
        return cls(cfg)

    @staticmethod
    def resolve_work_dir(cfg: Config) -> Path:
        return Path(cfg.work_dir or get_default_work_dir(Path(cfg.filename or 'run').stem, cfg.resume))

    @staticmethod
    def _initialize_ranks(cfg: Config) -> None:
        if cfg.launcher == 'none' or is_distributed():
            return
        if choose_device(cfg.device).type == 'cpu' and cfg.launcher == 'pytorch':
            distributed.init_process_group('gloo', timeout=_RANK_TIMEOUT)  # MMEngine's launchers require a GPU.
        else:
            init_dist(cfg.launcher, **{'timeout': int(_RANK_TIMEOUT.total_seconds()), **cfg.env_cfg.dist_cfg})

    def _resolve_classes(self) -> None:
        """Defaults to a closed-set detector's own classes, and checks that the detector accepts every vocabulary."""
        detector, data = self.model.detector, self.cfg.data
        # A model whose classes have no names takes the data's, in order.
        if getattr(detector, 'has_class_names', False) and not data.classes and not data.prompts:
            for domain in self.domains:
                domain.use_detector_classes(detector.class_names)
        for vocabulary in {domain.vocabulary for domain in self.domains}:
            detector.set_classes(vocabulary.texts)

    def _build_user_evaluator(self) -> Evaluator:
        return self.build_evaluator(deepcopy(self.cfg.test_evaluator))

    def get_pending_streams(self) -> list[ScoredStream]:
        streams = self.streams if self.model.communicator.count > 1 else self.streams[self.rank :: self.world_size]
        return [
            stream
            for stream in streams
            if not all((self.directory.path / domain.directory / SCORES).exists() for domain in stream.domains)
        ]

    def collect_results(self) -> dict[str, Any]:
        barrier()
        if self.rank > 0:
            return {}
        for metric in self.test_evaluator.metrics:
            dump_predictions(self.directory.path, self.domains, metric)
        if not self.directory.is_finished:
            write_results_file(self.directory.path, self.domains, self.cfg, self.settings, self.model.detector)
        return read_json(self.directory.path / RESULTS)

    def test(self) -> dict[str, Any]:
        for metric in self.test_evaluator.metrics:
            check_overwritable(metric.out_file_path, is_prediction_dump)
        results = super().test()
        if results:
            self.print_results(results)
        return results

    def print_results(self, results: dict[str, Any]) -> None:
        print_results(results, self.directory.path / RESULTS)
