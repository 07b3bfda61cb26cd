"""What cuvmm.pth imports as Python starts, if CUVMM is set. Importing cuvmm does the rest."""

import os
import sys

try:
    import cuvmm  # noqa: F401
except (Exception, SystemExit) as error:
    # Python would go on after the first kind, and report the second as a crash of its own.
    print(
        error if isinstance(error, SystemExit) else f"cuvmm: {error!r}", file=sys.stderr, flush=True
    )
    os._exit(1)
