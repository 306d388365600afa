# These run as a script in the server's own process, and cannot be imported from the tests.
collect_ignore = ["answers.py", "hub.py", "serve.py"]
