"""Computing a step's gradients from a CUDA graph, which replaces about a thousand kernel launches with one."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from osrbench.methods import Batch, Losses
from osrbench.methods.base import StreamBatch

# Eager steps at the start of a phase compile kernels and allocate state, which a capture cannot.
GRAPH_WARMUP_STEPS = 2


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    losses: Losses


class CudaGraphStep:
    """A drop-in replacement for `compute_gradients`, which it captures once for each value of `get_phase`."""

    def __init__(
        self, compute_gradients: Callable[[Batch], Losses], get_phase: Callable[[Batch], Hashable], device: torch.device
    ) -> None:
        self._compute_gradients = compute_gradients
        self._get_phase = get_phase
        self._stream = torch.cuda.Stream(device)
        self._phase: Hashable = object()
        self._phase_step_count = 0
        self._captured: _CapturedStep | None = None

    def __call__(self, batch: Batch) -> Losses:
        """Compute the gradients for `batch`, and return its losses."""
        phase = self._get_phase(batch)
        if phase != self._phase:
            self._phase = phase
            self._phase_step_count = 0
            self._captured = None
        self._phase_step_count += 1
        with torch.cuda.device(self._stream.device):
            if self._phase_step_count <= GRAPH_WARMUP_STEPS:
                return self._run_eagerly(batch)
            if self._captured is None:
                self._captured = self._capture_step(batch)
            for static_input, value in zip(_list_tensors(self._captured.batch), _list_tensors(batch), strict=True):
                static_input.copy_(value)
            self._captured.graph.replay()
        return Losses(*(loss.clone() for loss in self._captured.losses))

    def _run_eagerly(self, batch: Batch) -> Losses:
        """Run on the capture's stream, because libraries keep a workspace for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = self._compute_gradients(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def _capture_step(self, batch: Batch) -> _CapturedStep:
        static_streams = {
            name: StreamBatch(tuple(view.clone() for view in views), indices.clone(), labels.clone())
            for name, (views, indices, labels) in batch.streams.items()
        }
        static_batch = batch._replace(streams=static_streams)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            losses = self._compute_gradients(static_batch)
        return _CapturedStep(graph, static_batch, losses)


def _list_tensors(batch: Batch) -> list[Tensor]:
    return [tensor for stream in batch.streams.values() for tensor in (*stream.views, stream.indices, stream.labels)]
