"""Enough of bash to learn which commands a script runs, and with which words. Nothing is ever executed.

`tokens` and `syntax` parse, `expansion` and `conditions` work out values, and `walk` follows the script.
A value that only the run can know keeps a `$` in it.
"""
