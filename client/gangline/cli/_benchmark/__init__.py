"""The implementation of `gangline bench`.

`driver` starts the members or joins a job, and every member runs `sweep`. For each collective and
size, `work` prepares the arrays and the call, and `timing` measures it. `report` formats the rows.
"""
