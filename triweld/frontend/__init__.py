"""The ways in: NetBuilder and `torch.compile`. Importing this registers the backend."""

from triweld.frontend import backend
from triweld.support.compat.of_torch import register_backend

register_backend("triweld", backend.backend)
