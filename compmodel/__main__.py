"""`python -m compmodel`, for launchers that want a module: `torchrun --nproc-per-node 2 -m compmodel doctor`."""

import sys

from compmodel.cli import main

sys.exit(main())
