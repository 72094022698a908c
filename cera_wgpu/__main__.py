"""`python -m cera_wgpu` is the `cera-wgpu` command."""

import sys

from cera_wgpu.cli import main

if __name__ == "__main__":
    sys.exit(main())
