"""Each library's best ordinary way to run each kind of job, with its data already in place."""
