"""Saves and loads the state of an adapter's components."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from ..utils.errors import format_truncated_list, require
from ..utils.storage import FORMAT_VERSIONS, STATE_KIND, PathLike, load_versioned_tree, save_tree

if TYPE_CHECKING:
    from .adapter import Adapter


def _get_identity(adapter: 'Adapter') -> dict[str, Any]:
    detector = adapter.detector
    return dict(detector=detector.name, fingerprint=detector.fingerprint, vocabulary=list(adapter.vocabulary.texts))


def _get_component_states(adapter: 'Adapter') -> dict[str, Any]:
    return {name: state for name, component in adapter.components.items() if (state := component.state_dict())}


def save_state(adapter: 'Adapter', path: PathLike, extras: dict[str, Any]) -> None:
    with adapter.acquire_detector():
        history = dict(seed=adapter.seed, batch_index=adapter.batch_index, counts=dict(adapter.counts), extras=extras)
        tree = dict(history, identity=_get_identity(adapter), components=_get_component_states(adapter))
        save_tree(path, STATE_KIND, tree, FORMAT_VERSIONS[STATE_KIND])


def read_state(path: PathLike) -> dict[str, Any]:
    """The stored tree, migrated to the current format version."""
    tree, version = load_versioned_tree(path, STATE_KIND)
    return _migrate_version_1(tree) if version == 1 else tree


def load_state(adapter: 'Adapter', path: PathLike, resume: bool) -> dict[str, Any]:
    tree = read_state(path)
    with adapter.acquire_detector():
        states = _select_states(adapter, tree, path, resume)
        adapter.reset_state(seed=tree['seed'])
        for name, state in states.items():
            adapter.components[name].load_state_dict(state)
    adapter.batch_index, adapter.counts = tree['batch_index'], Counter(tree['counts'] if resume else {})
    return tree['extras']


def _select_states(adapter: 'Adapter', tree: dict[str, Any], path: PathLike, resume: bool) -> dict[str, Any]:
    """The stored component states that `adapter` takes. Raises `InputError` if the file does not fit it."""
    states, expected = tree['components'], _get_component_states(adapter)
    transfers = {name: adapter.components[name].state_transfer for name in expected}
    # Stream statistics are rebuilt within a few images, so a state may lack them.
    required = {name for name in expected if transfers[name] != 'reset'}
    is_transferable = not resume and 'refuse' not in transfers.values()
    for key, value in _get_identity(adapter).items():
        stored = tree['identity'][key]
        shown = [format_truncated_list(item, 6) if isinstance(item, list) else item for item in (stored, value)]
        require(
            stored == value or (is_transferable and key != 'detector'),
            f'{path} was saved with another {key} ({shown[0]}, not {shown[1]}).',
        )
    require(
        required <= states.keys() <= expected.keys(),
        f'{path} was saved with another method ({", ".join(states) or "none"}, not {", ".join(expected) or "none"}).',
    )
    if tree['identity'] != _get_identity(adapter):
        states = {name: state for name, state in states.items() if transfers[name] == 'keep'}
    for name, state in states.items():
        cause = adapter.components[name].check_state(state)
        require(not cause, f'{path} was saved with another method or other settings of model.{name}: {cause}.')
    return states


def _migrate_version_1(tree: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has a fixed slot for each part, and keeps the teacher's values beside the student's."""
    identity, state, components = tree['identity'], tree['state'], {}
    counts = dict(state['counts'])
    if 'teacher' in state:
        teacher = state['teacher'] or dict(teacher={}, student={}, optimizer={})
        for name in identity['method'][identity['method'].index('teacher') :]:
            if name not in state:
                components[name] = teacher['teacher'].get(name, {})
        step_count = counts.get('steps', 0)
        components['teacher'] = dict(student=teacher['student'], optimizer=teacher['optimizer'], step_count=step_count)
    if 'memory' in state:
        preprocessing = dict(size=tree.get('crop_size'), center_crop=False)
        components['memory'] = dict(
            encoder=identity['memory encoder'], preprocessing=preprocessing, instances=state['memory']
        )
    if 'skipping' in state:
        components['skipping'] = state['skipping']
    if 'remedies' in state:
        components['correction'] = state['remedies']
        counts['trials'] = sum(record['trials'] for record in state['remedies'].values())
        for symptom, record in state['remedies'].items():
            counts[f'symptom/{symptom}'] = record['images']
            counts |= {f'{key}/{symptom}': record.pop(key) for key in ('corrected', 'fallbacks')}
    return dict(
        tree,
        identity={key: identity[key] for key in ('detector', 'fingerprint', 'vocabulary')},
        components={name: {'_extra_state': value} for name, value in components.items()},
        batch_index=counts.get('batches', 0),
        counts=counts,
    )
