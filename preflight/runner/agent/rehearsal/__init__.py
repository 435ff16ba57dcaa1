"""Taking an unchanged script through its whole run, in a few dozen real steps.

After the first steps, the rehearsal finds all that rises evenly from step to step (`counters.py`) and all that the
loop's conditions compare (`conditions.py`). From those it knows when something new will happen (`timeline.py`), and
moves the counters to just before it. `director.py` puts the parts together.
"""
