"""`python -m ipu_t5`: the `ipu-t5` command, in the form that torchrun and poprun can launch."""

import sys

from ipu_t5.cli import main

sys.exit(main())
