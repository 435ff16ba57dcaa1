"""Field types that tell the reader of records how people may write a value."""

from typing import Annotated

Size = Annotated[int, "size"]  # bytes, or a number and a unit
SizeLimit = Annotated[int, "size limit"]  # also `unlimited`
CountLimit = Annotated[int, "count limit"]  # a number or `unlimited`
Version = Annotated[str, "version"]
Capability = Annotated[str, "capability"]  # `8.6`; `86` and `sm_86` are read as that

NOT_STORED = {"is_stored": False}  # the metadata of a field that no file holds
