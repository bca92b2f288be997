"""Following a job's tasks, and deciding what to restart and when the job has ended."""
