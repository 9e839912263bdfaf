import sys

from bwgmma.cli import main

sys.exit(main())
