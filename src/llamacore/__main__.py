import sys

from llamacore.cli import main

sys.exit(main())
