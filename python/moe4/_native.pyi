# The compiled module is private: the modules beside it give it types.
from typing import Any

def __getattr__(name: str) -> Any: ...
