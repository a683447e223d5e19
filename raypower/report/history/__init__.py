"""The energy history: what each job, team and level used, in one SQLite file."""
