"""Writes the corrupted images of a config to disk, with the pixels that a run would compute."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config
from PIL import Image

from ..datasets.files import CORRUPTION_RECORD, get_unique_stems, remove_common_directory
from ..datasets.formats.image_locator import SPLIT_MARKER
from ..datasets.images import read_image
from ..datasets.labelled import ImageFile
from ..datasets.labelled_source import LabelledSource
from ..datasets.transforms.corruptions import CLEAN, check_jpeg_quality, corrupt
from ..utils.errors import require
from ..utils.progress import Progress
from ..utils.storage import read_json, write_atomically, write_json, write_text
from .streams import get_corrupted_directory, get_corruption_levels, get_dataset_settings


class _CorruptionJob(NamedTuple):
    output_path: Path
    file: ImageFile
    corruption: str
    severity: int
    seed: int
    jpeg_quality: int | None


def write_corrupted(cfg: Config, output_directory: Path, worker_count: int) -> tuple[int, int]:
    """Write `CORRUPTION/SEVERITY/NAME.png` for each image. Return the numbers of new and of existing files."""
    jpeg_quality = cfg.get('corruption_jpeg_quality')
    check_jpeg_quality(jpeg_quality)
    require(worker_count >= 1, f'--workers must be >= 1; got {worker_count}.')
    require(cfg.limit is None or cfg.limit >= 1, f'limit must be >= 1; got {cfg.limit}.')
    levels = [level for level in get_corruption_levels(cfg) if level[0] != CLEAN]
    require(levels, 'Name the corruptions to write with --corruption.')
    jobs, split_by_directory = [], {}
    origin: dict[str, Any] = dict(seed=cfg.seed) | ({} if jpeg_quality is None else dict(jpeg_quality=jpeg_quality))
    for name, settings in get_dataset_settings(cfg).items():
        source = LabelledSource(settings)
        files = [image.file for image in source.load(cfg.limit).images]
        # Names come from all the annotations, so that they do not depend on `limit`.
        annotations = source.annotations.images
        names = remove_common_directory([image.parts for image in annotations])
        stems = get_unique_stems([n if a.has_suffix else f'{n}.png' for n, a in zip(names, annotations, strict=True)])
        origin[f'images of {name or "the data"}'] = str(files[0].path.resolve().parent)
        for level in levels:
            directory = get_corrupted_directory(output_directory / name, *level)
            split_by_directory[directory] = source.annotations.split
            jobs += [
                _CorruptionJob(directory / f'{stem}.png', file, *level, cfg.seed, jpeg_quality)
                for stem, file in zip(stems, files, strict=False)
            ]
    _record_origin(output_directory, origin, split_by_directory)
    pending = [job for job in jobs if not job.output_path.exists()]
    with ProcessPoolExecutor(worker_count) as pool, Progress('corrupting', len(pending)) as progress:
        try:
            for finished_count, _ in enumerate(pool.map(_write_image, pending, chunksize=4), 1):
                progress.update(finished_count)
        finally:
            pool.shutdown(cancel_futures=True)
    return len(pending), len(jobs) - len(pending)


def _record_origin(output_directory: Path, origin: dict[str, Any], split_by_directory: dict[Path, str]) -> None:
    """Store what the images are made from, and refuse a directory that holds images of another origin."""
    record_path = output_directory / CORRUPTION_RECORD
    if record_path.exists():
        recorded = read_json(record_path)
        require(
            recorded == origin, f'{output_directory} was written from {recorded}, not {origin}. Choose another --out.'
        )
    else:
        for directory in split_by_directory:
            require(not any(directory.glob('*')), f'{directory} holds other files. Choose another --out.')
    write_json(record_path, origin)
    for directory, split in split_by_directory.items():
        marker = directory / SPLIT_MARKER
        # Splits that share one image directory have the same origin and distinct names, so one marker cannot apply.
        is_shared = marker.exists() and marker.read_text(encoding='utf-8') != split
        write_text(marker, '' if is_shared else split)


def _write_image(job: _CorruptionJob) -> None:
    pixels = corrupt(
        read_image(*job.file), job.corruption, job.severity, job.seed, job.file.path.stem, job.jpeg_quality
    )
    with write_atomically(job.output_path) as scratch:
        Image.fromarray(pixels).save(scratch, 'PNG', compress_level=1)
