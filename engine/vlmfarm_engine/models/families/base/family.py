"""A model family: the parts that prompt a model, run it in PyTorch, export it and feed its graphs."""

from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

from vlmfarm_engine.models.families import check_supported, read_model_config
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Prompter
from vlmfarm_engine.models.families.base.spec import FamilySpec
from vlmfarm_engine.models.families.base.torch_model import TorchModel


class Family:
    """Made from a folder: a checkpoint, a float export or a bundle. A subclass only names the classes of its parts."""

    name: ClassVar[str]
    is_general: ClassVar[bool] = False
    configs_class: ClassVar[type[Configs]] = Configs
    prompter_class: ClassVar[type[Prompter]] = Prompter
    torch_model_class: ClassVar[type[TorchModel]]
    exporter_class: ClassVar[type[Exporter]]
    feeder_class: ClassVar[type[GraphFeeder]]

    def __init__(self, folder: Path, spec: FamilySpec) -> None:
        self.folder, self.spec = folder, spec
        self.configs = self.configs_class(folder)
        self.prompter = self.prompter_class(self.configs)
        self.exporter = self.exporter_class(self.configs, self.prompter)
        self.feeder = self.feeder_class(self.configs)

    @property
    def served_by_genai(self) -> bool:
        return self.spec.served_by_genai

    def load_torch_model(self) -> TorchModel:
        """A new copy each time, since tracing and the float model both change its modules."""
        return self.empty_torch_model().load()

    def empty_torch_model(self) -> TorchModel:
        return self.torch_model_class(self.configs)


def open_family(folder: Path) -> Family:
    """The family of a checkpoint, a float export or a bundle."""
    spec = check_supported(read_model_config(folder))
    family: Family = resolve_name(f"{spec.module}:{spec.class_name}")(folder, spec)
    return family
