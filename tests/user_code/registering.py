"""A user's script that brings its own model, data set and config keys, and no Trainer subclass."""

import sys
from dataclasses import dataclass, field, replace

from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
from torchtitan.train import Trainer

import titan_elastic
import titan_elastic.demo


@dataclass
class Notes:
    author: str = ""


@dataclass
class JobConfig:
    notes: Notes = field(default_factory=Notes)


demo = get_train_spec("demo_llama")
tiny = replace(demo.model_args["small"], dim=16, n_layers=1)
register_train_spec("mine", replace(demo, model_args={"tiny": tiny}))
DATASETS["my_text"] = DATASETS["python_help"]

if __name__ == "__main__":
    sys.exit(titan_elastic.launch(Trainer))
