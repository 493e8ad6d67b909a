import sys

from pytest_isolate._cli.main import main

sys.exit(main())
