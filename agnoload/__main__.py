"""`python -m agnoload`."""

import sys

from agnoload.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
