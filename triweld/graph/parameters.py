"""The parameters of a predictor, which belong to another program or to a module."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence

import torch


class SharedParameters(MutableMapping[str, torch.Tensor]):
    """Some of the `whole`, by name. It follows a training step, which replaces the tensors."""

    def __init__(self, whole: MutableMapping[str, torch.Tensor], names: Sequence[str]) -> None:
        self._whole, self._names = whole, dict.fromkeys(names)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._whole[name]

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        self._whole[name], self._names[name] = tensor, None

    def __delitem__(self, name: str) -> None:
        del self._names[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))
