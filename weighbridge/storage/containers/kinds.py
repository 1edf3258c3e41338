"""The ways in which a model's tensors lie in files, and which of them a destination asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ContainerName = Literal["folder", "file", "gguf"]


@dataclass(frozen=True, slots=True)
class Container:
    name: ContainerName
    # How the name of such a file ends. A folder's may end in anything else.
    suffixes: tuple[str, ...] = ()
    # Whether the tokenizer lies inside the weight file.
    holds_tokenizer: bool = False

    @property
    def staged_file(self) -> str | None:
        """What the one file is called until it is published."""
        return f"model{self.suffixes[0]}" if self.suffixes else None

    def __str__(self) -> str:
        return f"one file that ends in {self.suffixes[0]}" if self.suffixes else "a folder"


FOLDER, TORCH_FILE, GGUF_FILE = (
    Container("folder"),
    Container("file", (".pt", ".pth")),
    Container("gguf", (".gguf",), holds_tokenizer=True),
)
CONTAINERS = {container.name: container for container in (FOLDER, TORCH_FILE, GGUF_FILE)}


def container_of(path: Path) -> Container:
    return next((each for each in CONTAINERS.values() if path.suffix.lower() in each.suffixes), FOLDER)
