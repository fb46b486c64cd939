"""Tensors that one call computes and later calls read, perhaps on other streams."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def is_only_recorded(device: torch.device) -> bool:
    """Whether work that is queued now goes into a graph, which may never run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Kept:
    """The results of work that has just been queued."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self._written: torch.cuda.Event | None = None
        if device.type == "cuda" and not is_only_recorded(device):
            # An exported module imports Triton only when it runs on a GPU.
            from triweld.support.compat.of_triton import stream_getter  # noqa: PLC0415

            stream, self._stream = torch.cuda.current_stream(device), stream_getter()
            self._written, self._readers = stream.record_event(), {stream.cuda_stream}

    def on_the_current_stream(self, sources: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """A new stream waits for them, and holds back their memory and that of their `sources`."""
        if self._written is None or self._stream(self._device.index) in self._readers:
            return self._tensors
        # A capture cannot wait for what is outside it. torch synchronises before it begins one.
        if not is_only_recorded(self._device):
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._written)
            for x in (*self._tensors, *sources):
                x.record_stream(stream)
            self._readers.add(stream.cuda_stream)
        return self._tensors
