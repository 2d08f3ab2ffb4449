import sys

from titan_elastic.cli import main

sys.exit(main())
