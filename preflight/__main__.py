"""The `preflight` command."""

import gc

from preflight import cli


def main() -> int:
    """Run the command line, and return its exit code."""
    # Collecting garbage during the imports and again at exit finds nothing, and takes a tenth of a check.
    gc.set_threshold(100_000)
    code = cli.main()
    gc.freeze()
    return code


if __name__ == "__main__":
    raise SystemExit(main())
