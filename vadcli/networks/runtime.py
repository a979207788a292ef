"""Run a torch module on arrays, from its exported ONNX graph where possible.

ONNX Runtime is faster than torch on a CPU, and starts seconds sooner. This module imports torch
only to export a graph, or to run a module that has none.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vadcli.arrays import Array, hash_tensors
from vadcli.errors import VadError, wrap_unexpected_errors
from vadcli.networks.devices import to_device

if TYPE_CHECKING:
    from torch import nn

GRAPH_PREFIX = "graph."
_GRAPH_VERSION = 1
"""Increases whenever an exported module changes, so that no stored graph of it is used."""
_OPSET_VERSION = 20
_FORBIDDEN_FIELDS = {"external_data", "data_location", "domain", "functions", "g", "graphs"}
"""The ONNX fields for tensors in other files, for custom operators, and for loops."""


class NetworkRunner:
    """Maps arrays to one array. It is immutable: changed weights need a new runner."""

    def __init__(
        self,
        build_module: "Callable[[], nn.Module]",
        description: str,
        weights: Mapping[str, Array],
        graphs: Mapping[str, Array],
        device: str,
    ) -> None:
        """`description` and `weights` must determine the module, since their hash names its graph.

        `graphs` are the results of earlier exports. Those with another name are ignored.
        """
        self._build_module, self._weights, self._device = build_module, weights, device
        self._graph_name = GRAPH_PREFIX + hash_tensors(f"{_GRAPH_VERSION}{description}", weights)
        self._graph = graphs.get(self._graph_name)
        uses_graph = self._graph is not None and device == "cpu"
        self._module = None if uses_graph else build_module().to(device)

    def __call__(self, *inputs: Array) -> Array:
        if self._module is None:
            feed = {f"input{index}": values for index, values in enumerate(inputs)}
            used_names = (node.name for node in self._session.get_inputs())
            return np.asarray(self._session.run(None, {x: feed[x] for x in used_names})[0])
        import torch

        with torch.inference_mode():
            tensors = (to_device(torch.from_numpy(values), self._device) for values in inputs)
            return np.asarray(self._module(*tensors).cpu().numpy())

    def export_graph(self, *examples: tuple[Array, list[int]]) -> dict[str, Array]:
        """Return the uint8 graph by its name. Each example is an input and its dynamic axes."""
        if self._graph is not None:
            return {self._graph_name: self._graph}
        import onnx
        import torch

        axes = {f"input{index}": example[1] for index, example in enumerate(examples)}
        # The tracing exporter takes a fraction of a second; torch.export would take many.
        with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:
            torch.onnx.export(
                self._build_module().cpu().eval(),
                tuple(torch.from_numpy(values) for values, _ in examples),
                file,  # type: ignore[arg-type]
                input_names=list(axes),
                dynamic_axes=axes,
                opset_version=_OPSET_VERSION,
                dynamo=False,
            )
            model = onnx.load_model_from_string(file.getvalue())
        # An initializer that equals one of the weights stores only that weight's name.
        weight_names = {values.tobytes(): name for name, values in self._weights.items()}
        for initializer in model.graph.initializer:
            if weight_name := weight_names.get(initializer.raw_data):
                initializer.doc_string, initializer.raw_data = weight_name, b""
        return {self._graph_name: np.frombuffer(model.SerializeToString(), np.uint8)}

    @cached_property
    def _session(self) -> Any:
        # By default, ONNX Runtime stores a device id and uploads usage events from its import on.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnx
        import onnxruntime

        assert self._graph is not None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # callers run batches and clips in parallel
        options.log_severity_level = 4  # errors are raised too
        options.add_session_config_entry("session.load_model_format", "ONNX")
        with wrap_unexpected_errors(f"the model's tensor {self._graph_name}"):
            model = onnx.load_model_from_string(self._graph.tobytes())
            if names := _FORBIDDEN_FIELDS.intersection(_iterate_field_names(model)):
                raise VadError(f"the model has an ONNX graph with the forbidden field {min(names)}")
            for initializer in model.graph.initializer:
                if weight_name := initializer.doc_string:
                    initializer.raw_data = self._weights[weight_name].tobytes()
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )


def _iterate_field_names(message: Any) -> Iterator[str]:
    """Yield the name of each field that is set in a protobuf `message`, at any depth."""
    for field, value in message.ListFields():
        yield field.name
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_field_names(child)
