"""Context managers that limit the BLAS thread pools of NumPy and SciPy.

Each library has its own pool. When short calls to the two alternate, one pool busy-waits on the
cores that the other needs, which is up to 20 times slower than a single thread.
"""

import contextlib
from pathlib import Path

import scipy.linalg  # noqa: F401  threadpoolctl finds only loaded libraries.
from threadpoolctl import ThreadpoolController

_ALL_BLAS = ThreadpoolController().select(user_api="blas")
_LIBRARY_PATHS = [library["filepath"] for library in _ALL_BLAS.info()]
_SCIPY_BLAS = _ALL_BLAS.select(
    filepath=[path for path in _LIBRARY_PATHS if "scipy" in Path(path).parent.name]
)


def limit_blas_threads(enabled: bool = True) -> contextlib.AbstractContextManager[object]:
    """Limits both pools to one thread if `enabled`, for work on small matrices."""
    return _ALL_BLAS.limit(limits=1) if enabled else contextlib.nullcontext()


def limit_scipy_blas_threads() -> contextlib.AbstractContextManager[object]:
    """Limits SciPy's pool to one thread, for its optimizers on objectives with large products."""
    return _SCIPY_BLAS.limit(limits=1)
