import sys

from pytest_isolate._commands.main import main

sys.exit(main())
