"""What a job is: its roles and tasks, the file that describes it, and what each task is given."""
