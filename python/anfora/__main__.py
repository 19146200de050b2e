import sys

from anfora._cli import main

sys.exit(main())
