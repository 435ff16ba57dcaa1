"""Code that runs in the target environment, where preflight may not be installed.

An agent is a module with `main(argument, send)`: it gets one JSON value and sends any number of JSON objects back.
It needs only Python 3.8, the standard library and torch, and imports its neighbours relatively.
"""
