"""How bytes and waits reach the outside: HTTP, cloud sign-in, threads and event loops."""
