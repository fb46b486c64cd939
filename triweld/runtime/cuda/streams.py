"""Tensors that one call computes and later calls read, perhaps on other streams."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from triweld.support.compat.of_triton import stream_getter


class Kept:
    """Make it just after the work that writes `tensors` is queued. `sources` are kept with them."""

    def __init__(
        self, tensors: list[torch.Tensor], sources: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._tensors, self._sources, self._device = tensors, sources, device
        self._written: torch.cuda.Event | None = None
        self.outlives_the_call = True
        if device.type == "cuda" and (tensors or sources):
            # What a capture records has not run, and may never.
            self.outlives_the_call = not torch.cuda.is_current_stream_capturing()
            if self.outlives_the_call:
                stream = torch.cuda.current_stream(device)
                self._written, self._readers = stream.record_event(), {stream.cuda_stream}
                self._stream = stream_getter()

    def on_the_current_stream(self) -> list[torch.Tensor]:
        """A stream that is new to them waits for their values, and holds back their memory."""
        if self._written is None or self._stream(self._device.index) in self._readers:
            return self._tensors
        # A capture cannot wait for what is outside it. torch synchronises before it begins one.
        if not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._written)
            for x in (*self._tensors, *self._sources):
                x.record_stream(stream)
            self._readers.add(stream.cuda_stream)
        return self._tensors
