"""The stream of `ttaod run`: image files, videos or a live source."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from ..datasets.images import read_image
from ..datasets.sources import SkippedFrame, SourceFrame, UnlabelledSource
from ..datasets.vocabulary import Vocabulary
from ..structures.samples import pack_image
from ..utils.errors import InputError, require
from ..utils.storage import STATE_KIND, load_versioned_tree, write_json
from .loading import collate_samples, load_samples, split_batches
from .loop import BaseStream, Step
from .unlabelled_outputs import OutputOptions, UnlabelledOutputs

STATE, SUMMARY = 'state.safetensors', 'summary.json'
_FRAME_FIELDS = ('stem', 'video_name', 'video_stem', 'frame_index', 'time', 'duration')


def pack_frame(view: Any, frame: SourceFrame | SkippedFrame) -> dict[str, Any] | SkippedFrame:
    """The packed sample of a frame. A file that cannot be read becomes a `SkippedFrame`."""
    if isinstance(frame, SkippedFrame):
        return frame
    try:
        image = read_image(str(frame.path)) if frame.image is None else frame.image
    except InputError as error:
        return SkippedFrame(str(error), 1, frame.position)
    metainfo = dict(img_id=frame.id, img_path=frame.path and str(frame.path), file_name=frame.name)
    metainfo |= {name: getattr(frame, name) for name in _FRAME_FIELDS}
    return pack_image(image, view, source_position=frame.position, **metainfo)


class UnlabelledStream(BaseStream):
    """Frames that cannot be read are named, skipped and counted.

    Args:
        method: The method's name, for the summary.
        state_path: An adaptation state to start from, if it exists, and to keep up to date when learning.
    """

    def __init__(
        self,
        source: UnlabelledSource,
        vocabulary: Vocabulary,
        seed: int,
        method: str,
        directory: Path,
        options: OutputOptions,
        state_path: Path | None,
        learn: bool,
    ) -> None:
        self.source, self.vocabulary, self.seed, self.method = source, vocabulary, seed, method
        self.directory, self.options, self.state_path, self.explore = directory, options, state_path, learn
        self.name = 'frames' if source.is_single_video or source.is_live else 'images'
        self.image_count, self.is_endless = source.frame_count, source.is_live
        self._pending_skips: list[SkippedFrame] = []

    def open(self, progress_directory: Path, state: dict[str, Any] | None) -> None:
        existing_state = self.state_path if self.state_path and self.state_path.exists() else None
        if state is None:
            state = dict(run_id=uuid4().hex, source_position=None, images=0, skipped=[], skipped_count=0, seconds=0.0)
            if existing_state:
                self.adapter.load_state(existing_state)
            if self.state_path and self.explore:  # An unwritable path fails now.
                self.adapter.save_state(self.state_path, run_id=state['run_id'])
        elif existing_state and self.explore:
            require(
                load_versioned_tree(existing_state, STATE_KIND)[0]['extras'].get('run_id') == state['run_id'],
                f'{self.state_path} was changed after this run was interrupted, and resuming would replace it. '
                'Move that file away to resume.',
            )
        self.state, self._start_time = state, time.monotonic() - state['seconds']
        self.position = state['images'] + state['skipped_count']
        self.outputs = UnlabelledOutputs(
            self.directory, self.adapter, self.options, self.source.is_single_video, state.get('outputs', {})
        )

    def __iter__(self) -> Iterator[dict[str, list[Any]]]:
        return map(collate_samples, split_batches(self._iterate_samples(), self.adapter.batch_size))

    def _iterate_samples(self) -> Iterator[dict[str, Any]]:
        frames = self.source.iterate_frames(self.state['source_position'], decode_images=False)
        num_workers = 0 if self.source.is_live else self.num_workers  # A prefetched live frame would be stale.
        for item in load_samples(partial(pack_frame, self.adapter.test_view), frames, self.adapter, num_workers):
            if isinstance(item, InputError):
                raise item
            is_skipped = isinstance(item, SkippedFrame)
            self._read_position = item.position if is_skipped else item['data_samples'].source_position
            if is_skipped:
                print(f'skipped: {item.message}', file=sys.stderr)
                self._pending_skips.append(item)
            else:
                yield item

    def _commit(self, image_count: int) -> None:
        """Counts a finished batch, and the frames that were skipped while it was read."""
        state, skips, self._pending_skips = self.state, self._pending_skips, []
        state['images'] += image_count
        state['skipped'] += [skip.message for skip in skips]
        state['skipped_count'] += sum(skip.count for skip in skips)
        self.position = state['images'] + state['skipped_count']

    def record_predictions(self, step: Step) -> None:
        self.outputs.write_predictions(step)

    def record_adaptation(self, step: Step) -> None:
        self.outputs.write_comparison(step)
        self.state['source_position'] = self._read_position
        self._commit(len(step.outputs))

    def state_dict(self) -> dict[str, Any]:
        self.state.update(outputs=self.outputs.state_dict(), seconds=time.monotonic() - self._start_time)
        return self.state

    def _get_saved_state_path(self) -> Path | None:
        """Without pictures, image crops are stored only where the user asked for a state."""
        if not self.explore or (not self.state_path and not self.options.pictures and self.adapter.has_pixels):
            return None
        return self.state_path or self.directory / STATE

    def after_snapshot(self, is_last: bool) -> None:
        if (path := self._get_saved_state_path()) and (is_last or self.state_path):
            self.adapter.save_state(path, run_id=self.state['run_id'])

    def finish(self) -> dict[str, Any]:
        self._commit(0)
        self.close()
        state, source = self.state, self.source
        require(state['images'], f'No image could be read; {state["skipped_count"]} were skipped.')
        summary = dict(
            detector=self.adapter.detector.name,
            method=self.method,
            **{key: state[key] for key in ('images', 'skipped', 'skipped_count', 'seconds')},
            excluded=source.excluded,
            dropped_frames=source.dropped_count,
            reconnections=source.reconnect_count,
            state=self._get_saved_state_path(),
            adaptation=self.adapter.get_summary(),
        )
        write_json(self.directory / SUMMARY, summary)
        return summary

    def close(self) -> None:
        self.source.close()
        if hasattr(self, 'outputs'):
            self.outputs.close()
