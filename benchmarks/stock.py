"""TorchTitan's own trainers under torchrun, with nothing of ours but what a CPU needs."""

import sys

from torchtitan.train import Trainer, main

from titan_elastic.titan.cpu import for_this_machine

if __name__ == "__main__":
    if "--fault_tolerance.enable" in sys.argv:
        from torchtitan.experiments.ft.train import FTTrainer as Trainer
    main(for_this_machine(Trainer))
