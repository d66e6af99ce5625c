"""The worker process: it runs one model in a sandbox, and is not trusted."""
