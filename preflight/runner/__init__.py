"""Running the user's code, watched and in a sandbox. Linux only.

`supervisor.run` is the way in. This file imports nothing, since the agent and the stand-in programs start here too.
"""
