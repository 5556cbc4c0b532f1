import sys

from pybridge._cli import main

sys.exit(main())
