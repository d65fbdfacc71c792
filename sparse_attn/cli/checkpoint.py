"""Turning what can be wrong with a ``--model`` argument into one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging


def context_limit(name: str, model_types: Sequence[str]) -> int:
    """Return how many tokens the model reads at most. Raise if it is missing or of another type.

    Only the config is read, since weights can take minutes to arrive.
    """
    if Path(name).is_dir():
        logging.disable_progress_bar()  # nothing will be downloaded
    with loading("config", name):
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    if model_type not in model_types:
        raise ValueError(f"--model must be of type {' or '.join(model_types)}, got {model_type} ({name})")
    with loading("config", name):
        return AutoConfig.from_pretrained(name).max_position_embeddings


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """The loaders raise errors of many types on a damaged file, and most do not say which file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot load the {part} of {name}: {error}") from error
