"""Code that runs inside every Python process of the job, where preflight may not be installed.

It needs only Python 3.8 and the standard library, imports relatively, and touches torch only once the script has
imported it. `site/sitecustomize.py` is the way in. `hooks.py` and `dispatch.py` turn torch's training loop into hooks;
`observers/` listen and report, `substitutes/` stand in for what is not here, and `rehearsal/` skips ahead.
"""
