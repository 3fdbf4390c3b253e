"""Tables, from a file to the columns that a task needs.

`dialect` sniffs how a file is written, and `reader` makes a `Dataset` of its cells. `columns` gives
each column a type, by what `cells` says of its cells. `roles` finds the columns for the roles that
a task declares.
"""
