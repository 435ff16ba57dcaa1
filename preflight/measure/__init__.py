"""`preflight measure`: running the real launch command for a few steps. Linux only.

`session.measure` is the way in. This file stays empty, since the stand-ins start from this package too.
"""
