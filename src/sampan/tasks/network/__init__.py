"""The `network` task: run and train a network that was imported, or traced from a Module."""

from sampan.tasks.network.importing import import_files
from sampan.tasks.network.model import NetworkModel, train
from sampan.tasks.network.settings import Settings as Settings

__all__ = ["NetworkModel", "import_files", "train"]
