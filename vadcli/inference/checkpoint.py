"""The scorer's state at the end of a recording, so that a new file costs only its own time.

It is a cache: without it, the earlier files are read again and give the same scores.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from vadcli.arrays import hash_tensors
from vadcli.files import replace_file_atomically
from vadcli.preprocessing.state import State


def save_checkpoint(path: Path, key: str, states: dict[str, State]) -> None:
    """`key` identifies the model and the video that the states result from."""
    tensors = {
        f"{stage}/{name}": np.asarray(value, order="C")
        for stage, state in states.items()
        for name, value in state.items()
    }
    content = safetensors.numpy.save(tensors, {"checksum": hash_tensors(key, tensors)})
    with replace_file_atomically(path) as partial:
        partial.write_bytes(content)


def load_checkpoint(path: Path, key: str) -> dict[str, State] | None:
    """Return the states, or None if the file is missing, damaged, or has another `key`."""
    with (
        suppress(OSError, TypeError, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if file.metadata() == {"checksum": hash_tensors(key, tensors)}:
            states: dict[str, State] = {}
            for full_name, values in tensors.items():
                stage, _, name = full_name.partition("/")
                states.setdefault(stage, {})[name] = values if values.ndim else values.item()
            return states
    return None
