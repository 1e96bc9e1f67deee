"""One rank of a torchtitan job on Gloo. Its trainer, model, loss and checkpointer are real.

Stand-ins replace only what needs a GPU, or a newer PyTorch than the tests have.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from tests.dropins.jobs import (
    COUNT,
    LENGTH,
    RANK,
    documents,
    kill_if_due,
    note,
    run_all,
)


def nothing(*_):
    pass


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    """The varlen kernel's result, from the document boundaries that torchtitan has found."""
    slots = torch.arange(len(q_THK))
    document = torch.bucketize(slots, attention_metadata.cu_seq_q.long(), right=True)
    mask = (document[:, None] == document) & (slots[:, None] >= slots)
    heads = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
    return attended.transpose(0, 1)


def stand_in():
    sys.modules["tensorflow"] = None  # Grain and TensorBoard would import it, which is slow.
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(pipelining).setdefault(name, object)
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(["set_device", "reset_peak_memory_stats", "empty_cache"], nothing),
        synchronize=nothing,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda _: {},
    )
    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as dist_utils
    from torchtitan.models.common.attention import VarlenInnerAttention

    VarlenInnerAttention.forward = attend
    dist_utils.set_pg_timeouts = lambda **_: None
    policy, divide_by = fsdp.MixedPrecisionPolicy, fsdp.FSDPModule.set_gradient_divide_factor
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **options: policy(**options)
    fsdp.resolve_fsdp_mesh = lambda context: (context.get_activated_mesh(["dp_shard"]), None)

    def divide_after_summing(module, factor):
        module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums.
        divide_by(module, factor)

    fsdp.FSDPModule.set_gradient_divide_factor = divide_after_summing


def config_of(job):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.validator import Validator
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    from agnoload.adapters.torchtitan import DataLoader

    config = llama3_debugmodel(seq_len=LENGTH)
    config.dataloader = DataLoader.Config(data=job["data"])
    if job.get("eval"):
        validation = DataLoader.Config(data=job["eval"])
        config.validator = Validator.Config(freq=4, steps=1000, dataloader=validation)
    config.model.layers = config.model.layers[:1]
    config.model.local_compile_regions = []
    config.loss = CrossEntropyLoss.Config(global_vocab_size=config.model.vocab_size)
    config.hf_assets_path, config.dump_folder = "tokeniser", job["folder"] or job["name"]
    config.activation_remat, config.debug.seed, config.metrics.log_freq = None, 0, 1
    config.metrics.enable_tensorboard = config.metrics.enable_wandb = False
    config.optim.lr_scheduler.total_steps = 12
    config.checkpointer = None
    if job["folder"]:
        config.checkpointer = CheckpointManager.Config(
            interval=5, last_save_model_only=False, async_mode="async"
        )
    training, tokens = config.training, job["rows"] * LENGTH
    training.steps, training.num_tokens_per_train_step = job["steps"], tokens
    training.num_tokens_per_microbatch_per_dp_rank = tokens // COUNT // job["microbatches"]
    training.mixed_precision_param, training.disable_cuda_graphs = "float32", True
    for path, value in job["settings"].items():
        *parents, name = path.split(".")
        owner = config
        for parent in parents:
            owner = getattr(owner, parent)
        assert hasattr(owner, name)
        setattr(owner, name, value)
    return config


def train(job):
    from torchtitan import trainer as module
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.observability.metrics import MetricsProcessor

    prepare, take_step = Decoder.preprocess_inputs, module.Trainer.train_step

    def watched_step(self, microbatches):
        if self.engine.num_completed_steps == job.get("killed_at"):
            self.engine.checkpointer.maybe_wait_for_saving()
            dist.barrier()
            kill_if_due(job, self.engine.num_completed_steps)
        take_step(self, microbatches)

    def watched_inputs(model, inputs, **options):
        step, real = trainer.engine.num_completed_steps, ~inputs["padding_mask"]
        assert (inputs["labels"][~real] == -100).all()
        if not model.training:
            note(job, "eval_targets", [step - 1, int((inputs["labels"] != -100).sum())])
        else:
            arrays = (inputs[key][real] for key in ("input", "labels", "positions"))
            note(job, "documents", [step, documents(*arrays)])
        return prepare(model, inputs, **options)

    def log(_, step, loss, *others, **more):
        note(job, "loss", [step - 1, loss])

    def log_validation(_, loss, step):
        note(job, "eval_loss", [step - 1, loss])

    with ExitStack() as stack:
        stack.enter_context(patch.object(module.Trainer, "train_step", watched_step))
        stack.enter_context(patch.object(Decoder, "preprocess_inputs", watched_inputs))
        stack.enter_context(patch.object(MetricsProcessor, "log", log))
        stack.enter_context(patch.object(MetricsProcessor, "log_validation", log_validation))
        if "parallelism.tensor_parallel_degree" in job["settings"]:
            # FSDP over one rank, which this PyTorch cannot combine with torchtitan's sharding.
            stack.enter_context(patch("torchtitan.distributed.fsdp.apply_fsdp_to_decoder"))
        trainer = config_of(job).build()
        stack.callback(trainer.close)
        if hook := job.get("without_hook"):
            delattr(trainer, hook)
            next(iter(trainer.dataloader))  # This version of the trainer would miss it first.
        trainer.train()
        assert trainer.dataloader.stats()["batches"] > 0


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK="0", RANK=str(RANK), WORLD_SIZE=str(COUNT))
    stand_in()
    store = Path(sys.argv[1]).resolve().with_suffix(".store")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=RANK, world_size=COUNT)
    run_all(train)
    dist.destroy_process_group()
