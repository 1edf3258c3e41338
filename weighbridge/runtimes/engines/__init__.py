"""Running a real runtime: what it is asked, what it answers, and the process that it runs in."""
