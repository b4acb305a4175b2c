import sys

from tomolens.cli.main import main

sys.exit(main())
