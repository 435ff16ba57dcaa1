"""The virtual GPU's half in the user's interpreter, where preflight may not be installed.

It needs only Python 3.8, the standard library and torch, and imports nothing outside this folder. Import its modules
after torch: `device` for the virtual GPU, and `groups` and `peak`, which also work on a real one.
"""
