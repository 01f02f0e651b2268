"""The other libraries, each called as vLLM calls it. Importing one needs its packages."""
