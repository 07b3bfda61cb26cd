"""cuvmm under PyTorch. Importing this doesn't import PyTorch."""

from ._install import install
from ._pools import graph_pool_handle, pool_of, use_pool
from ._sleeper import Sleeper

__all__ = ["Sleeper", "graph_pool_handle", "install", "pool_of", "use_pool"]
