"""A process that stands in one place until its input closes. The argument names the function."""

import sys


def all_reduce():
    print(flush=True)
    sys.stdin.read()


def load_adapter():
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
