"""Imported once, by the process from which all ranks are forked."""

import gc

import accelerate  # noqa: F401
import lightning  # noqa: F401
import peft  # noqa: F401
import torch.distributed.tensor.parallel  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401
from trl import DPOTrainer, SFTTrainer  # noqa: F401

gc.freeze()  # See conftest.py.
