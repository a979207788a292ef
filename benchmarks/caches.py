"""Disk caches for the two slow steps of a run: training R and D, and running the backbone."""

import hashlib
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch

from vadcli.arrays import Array
from vadcli.detectors.appearance_model import AppearanceModel
from vadcli.files import replace_file_atomically
from vadcli.networks.protocol import TrainingData
from vadcli.networks.rd import Rd

type TrainingStage = Callable[[Rd, TrainingData], None]
_MAX_FEATURE_BYTES = 1 << 30
"""A feature database stops growing at this size, which days of video would exceed."""


@contextmanager
def cache_rd_weights(directory: Path, retrain: bool) -> Iterator[None]:
    """Make `Rd.fit` and `Rd.refine` load their result from `directory`, or else save it there.

    `directory` must be specific to the training video and the seed. The RNG state is restored
    with the weights, so the rest of the training is that of an uncached run.
    """

    def wrap_stage(stage: TrainingStage) -> TrainingStage:
        def run_stage(network: Rd, data: TrainingData) -> None:
            settings_hash = _hash_bytes(repr(replace(network.settings, backbone="none")).encode())
            path = directory / f"{stage.__name__}-{settings_hash}.safetensors"
            is_cuda = network.device.type == "cuda"
            if path.exists() and not retrain:
                tensors = safetensors.torch.load_file(path)
                torch.set_rng_state(tensors.pop("cpu_rng_state"))
                if (state := tensors.pop("cuda_rng_state", None)) is not None and is_cuda:
                    torch.cuda.set_rng_state(state, network.device)
                network.load_state_dict(tensors)
                return
            stage(network, data)
            tensors = {name: x.cpu().contiguous() for name, x in network.state_dict().items()}
            tensors["cpu_rng_state"] = torch.get_rng_state()
            if is_cuda:
                tensors["cuda_rng_state"] = torch.cuda.get_rng_state(network.device)
            with replace_file_atomically(path) as partial_path:
                partial_path.write_bytes(safetensors.torch.save(tensors))

        return run_stage

    directory.mkdir(parents=True, exist_ok=True)
    with patch.multiple(Rd, fit=wrap_stage(Rd.fit), refine=wrap_stage(Rd.refine)):
        yield


@contextmanager
def cache_backbone_features(path: Path) -> Iterator[None]:
    """Memoize `AppearanceModel.embed` on the CPU, by image hash, in the database at `path`."""
    embed, lock = AppearanceModel.embed, threading.Lock()

    @lru_cache(maxsize=1)
    def probe_model(model: AppearanceModel, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
        """Return the hash and shape of a fixed image's features, which identify the extractor."""
        image = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=np.uint8)
        features = embed(model, image)[0]
        return _hash_bytes(features.tobytes()), features.shape

    def extract_features(model: AppearanceModel, images: Array) -> Array:
        if model.device != "cpu" or not len(images):
            return embed(model, images)
        extractor_hash, shape = probe_model(model, images.shape[1:])
        keys = [extractor_hash + _hash_bytes(image.tobytes()) for image in images]
        query = f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(keys))})"
        with lock:
            values = dict(database.execute(query, keys))
        if missing_indices := [index for index, key in enumerate(keys) if key not in values]:
            features = embed(model, images[missing_indices])
            rows = [(keys[i], x.tobytes()) for i, x in zip(missing_indices, features, strict=True)]
            values.update(rows)
            if path.stat().st_size < _MAX_FEATURE_BYTES:
                with lock, database:
                    database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
        buffer = bytearray().join(values[key] for key in keys)
        return np.frombuffer(buffer, np.float16).reshape(-1, *shape)

    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(path, timeout=60, check_same_thread=False)) as database,
        patch.object(AppearanceModel, "embed", extract_features),
    ):
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, value BLOB)")
        yield


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
