"""Times moe4 and its peers side by side on a GPU. Run it with `python -m bench.gpu`."""
