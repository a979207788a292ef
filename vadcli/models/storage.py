"""The model file: tensors and a JSON header under one checksum, which is the model's id."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from vadcli.arrays import Array, hash_tensors
from vadcli.errors import VadError, wrap_errors
from vadcli.files import replace_file_atomically
from vadcli.models.migration import migrate_model
from vadcli.models.schema import FORMAT, Header


class ModelContents(NamedTuple):
    tensors: dict[str, Array]
    header: Header

    def to_json_object(self) -> dict[str, Any]:
        return {"format": FORMAT, **msgspec.to_builtins(self.header)}

    def compute_id(self) -> str:
        return compute_model_id(self.to_json_object(), self.tensors)


def write_model_file(path: Path, contents: ModelContents) -> str:
    """Return the model's id."""
    tensors = {name: np.asarray(values, order="C") for name, values in contents.tensors.items()}
    model_id = contents.compute_id()
    # There is one metadata entry, since safetensors would write several in random order.
    metadata = {"vad": json.dumps(contents.to_json_object() | {"id": model_id})}
    with replace_file_atomically(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, metadata))
    return model_id


def read_model_file(path: Path) -> tuple[ModelContents, str]:
    """Return the contents in the current format, and the model's id."""
    if not path.is_file():
        raise VadError(f"{path}: no such model; create one with `vad train`, or set --model")
    errors = (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError)
    with (
        wrap_errors(f"{path}: damaged, or not a model of vad", *errors),
        safetensors.safe_open(path, "numpy") as file,
    ):
        header = json.loads((file.metadata() or {})["vad"])
        if header["format"] > FORMAT:
            raise VadError(f"{path}: written by a newer vad; upgrade to use it")
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if (model_id := header.pop("id")) != compute_model_id(header, tensors):
            raise VadError(f"{path}: damaged: its contents do not match its checksum")
        tensors, header = migrate_model(header.pop("format"), tensors, header)
        return ModelContents(tensors, msgspec.convert(header, Header)), model_id


def compute_model_id(header: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    return hash_tensors(json.dumps(header, sort_keys=True), tensors)
