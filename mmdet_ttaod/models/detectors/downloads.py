"""Downloads weights and tokenizers once, into the usual torch and Hugging Face caches."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlparse

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from ...utils.errors import InputError, require

# Hugging Face repositories with the same weights as OpenMMLab's files, by the SHA-256 prefix in the file's name.
_MIRRORS = {
    'b448804b': 'openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_grit_v3det',
    '822d7e9d': 'IDEA-Research/grounding-dino-tiny',
    '55949c9c': 'IDEA-Research/grounding-dino-base',
}
_RENAMED_REPOSITORIES = {'bert-base-uncased': 'google-bert/bert-base-uncased'}  # mmdet's configs have the old name.


def download_file(url: str) -> Path:
    """Returns the cached copy of `url`, which is downloaded on first use."""
    path = Path(torch.hub.get_dir(), 'checkpoints', Path(urlparse(url).path).name)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        match = torch.hub.HASH_REGEX.search(path.name)
        hash_prefix = match[1] if match and len(match[1]) == 8 and 'openmmlab' in url else None
        try:
            torch.hub.download_url_to_file(url, str(path), hash_prefix)
        except (OSError, RuntimeError) as error:
            mirror = _MIRRORS.get(hash_prefix or '')
            advice = f'Hugging Face has the same weights: give {mirror} as the checkpoint. ' if mirror else ''
            raise InputError(
                f'Cannot download {url} ({error}). {advice}If you download the file another way, pass it as the '
                f'checkpoint or put it in {path.parent}.'
            ) from error
    return path


def get_model_directory(source: str, files: Sequence[str]) -> Path:
    """Returns a directory that contains `files`: `source` itself, or the cache of that Hugging Face repository."""
    if Path(source).is_dir():
        for name in files:
            require(Path(source, name).is_file(), f'{source} has no {name}.')
        return Path(source)
    source = _RENAMED_REPOSITORIES.get(source, source)
    try:
        paths = [try_to_load_from_cache(source, name) for name in files]
        if not all(isinstance(path, str) for path in paths):
            paths = [hf_hub_download(source, name) for name in files]
    except Exception as error:  # The hub raises the errors of whichever HTTP client it uses.
        raise InputError(
            f'{source} is not a directory, and cannot be downloaded from Hugging Face '
            f'({str(error).splitlines()[0]}). Check the name and the connection, or give a local directory '
            f'that contains {", ".join(files)}.'
        ) from error
    return Path(str(paths[0])).parent
