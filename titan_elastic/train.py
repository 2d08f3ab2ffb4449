"""`torchrun -m titan_elastic.train` runs one replica against a lighthouse of your own."""

import pkgutil
import sys

from titan_elastic import cli, launch

if __name__ == "__main__":
    sys.exit(launch(pkgutil.resolve_name(cli.STOCK_TRAINER)))
