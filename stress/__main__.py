"""`python -m stress` is the `epstress` command."""

from stress.cli import main

if __name__ == "__main__":
    main()
