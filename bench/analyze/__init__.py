"""`bench analyze` and `bench compare`: looking inside one backend, and beside it."""
