"""`python -m pcnum` is the `pcnum` command."""

from pcnum.cli import main

if __name__ == "__main__":
    main()
