"""Run a sweep's rows in another process: one that may crash in the caller's place, or an executor's."""
