"""What each loader does with a checkpoint as it is stored. A module here with a `RUNTIME` is a runtime."""
