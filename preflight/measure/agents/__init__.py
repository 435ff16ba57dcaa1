"""Code that runs inside every Python process of the measured job, where preflight may not be installed.

It needs only Python 3.8 and the standard library, imports its neighbours relatively, and touches torch only once the
script has imported it. `site/sitecustomize.py` is the way in.
"""
