"""Enough of Python to learn which library calls a script makes, and with which values. Nothing is ever executed.

The script is followed from top to bottom with the command's own words, into its functions and local modules.
`expressions`, `functions` and `statements` follow the syntax, `library` knows what a few functions return, and
`parsers` and `signatures` read the command line. The result is a `Trace`.

Where a condition cannot be decided, every branch is followed, and what it does is less than certain.
"""
