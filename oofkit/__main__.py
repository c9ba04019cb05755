"""The entry point of `python -m oofkit`."""

from oofkit.cli import main

if __name__ == "__main__":
    main()
