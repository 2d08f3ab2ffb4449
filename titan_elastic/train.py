"""`torchrun -m titan_elastic.train` runs one replica against a lighthouse of your own."""

import argparse
import pkgutil
import sys

from titan_elastic import cli, launch

if __name__ == "__main__":
    _parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _parser.add_argument("--trainer", default=cli.STOCK_TRAINER)
    _known, _rest = _parser.parse_known_args()
    sys.exit(launch(pkgutil.resolve_name(_known.trainer), _rest))
