"""One process of a MaxText job, with two CPU devices. It runs the command, and watches the loop."""

import functools
import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather, sync_global_devices
from jaxlib import _jax

from tests.dropins.jobs import (
    COUNT,
    LENGTH,
    RANK,
    VOCAB_SIZE,
    documents,
    kill_if_due,
    note,
    run_all,
)

# With DECOUPLE_GCLOUD, these keep MaxText from monitoring or probing anything.
QUIET = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "monitor_step_time_deviation": False,
    "enable_gcp_goodput_metrics": False,
    "enable_gcp_step_deviation_metrics": False,
    "enable_rolling_window_goodput": False,
    "report_heartbeat_metric_for_gcp_monitoring": False,
    "report_performance_metric_for_gcp_monitoring": False,
    "managed_mldiagnostics": False,
    "managed_mldiagnostics_on_demand_profiling": False,
    "enable_checkpoint_cloud_logger": False,
    "use_vertex_tensorboard": False,
    "enable_tensorboard": False,
    "enable_wandb": False,
    "gcs_metrics": False,
    "log_config": False,
}
TINY = {
    "base_emb_dim": 16,
    "base_mlp_dim": 16,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "base_num_decoder_layers": 1,
    "head_dim": 8,
    "vocab_size": VOCAB_SIZE,
    "max_target_length": LENGTH,
    "attention": "dot_product",
    "dtype": "float32",
    "remat_policy": "none",
    "scan_layers": False,
    "sharding_tolerance": 1.0,
    "learning_rate": 0.02,
    "learning_rate_schedule_steps": 12,
    "checkpoint_period": 4,
}


def train(job):
    from maxtext.common import checkpointing
    from maxtext.common.data_loader import DataLoader
    from maxtext.common.metric_logger import MetricLogger
    from maxtext.trainers.pre_train import train as trainer

    load, iterate = DataLoader.load_next_batch, trainer.training_loop_iteration
    write, now = MetricLogger.write_metrics, {}

    def watched_iteration(devices, variables, fixed, **options):
        now["step"] = step = variables["step"]
        if step == job.get("killed_at"):
            checkpointing.wait_until_finished(variables["checkpoint_manager"])
            sync_global_devices("logged")
            kill_if_due(job, step)
        metrics = iterate(devices, variables, fixed, **options)
        scalars = metrics["scalar"]
        note(job, "loss", [step, float(scalars["learning/loss"])])
        note(job, "targets", [step, int(scalars["learning/total_weights"])])
        return metrics

    def watched_load(self, **options):
        batch = load(self, **options)
        rows = process_allgather(batch, tiled=True)
        labels = np.where(rows["targets_segmentation"] > 0, rows["targets"], -100)
        arrays = rows["inputs"], labels, rows["inputs_position"]
        if RANK == 0 and not job["settings"].get("ici_context_parallelism"):
            found = documents(*(x[rows["inputs_segmentation"] > 0] for x in arrays))
            note(job, "documents", [now["step"], found])
        return batch

    def watched_write(self, metrics, step, metric_type="train"):
        if metric_type == "eval":
            scalars = metrics["scalar"]
            note(job, "eval_loss", [step, float(scalars["eval/avg_loss"])])
            if RANK == 0:
                note(job, "eval_targets", [step, int(scalars["eval/total_weights"])])
        write(self, metrics, step, metric_type)

    settings = QUIET | TINY
    settings |= {
        "jax_cache_dir": os.environ["JAX_CACHE"],
        "base_output_directory": Path.cwd(),
        "run_name": job["folder"] or job["name"],
        "enable_checkpointing": bool(job["folder"]),
        "steps": job["steps"],
        "per_device_batch_size": job["rows"] / jax.device_count() / job["microbatches"],
        "gradient_accumulation_steps": job["microbatches"],
    }
    argv = ["", job["data"], *job.get("flags", [])]
    if job.get("eval"):
        argv += ["--eval", job["eval"]]
        settings |= {"eval_interval": 4, "eval_start_step": 3, "eval_per_device_batch_size": 1}
    argv += [f"{key}={value}" for key, value in (settings | job["settings"]).items()]
    with ExitStack() as stack:
        stack.enter_context(patch.object(trainer, "training_loop_iteration", watched_iteration))
        stack.enter_context(patch.object(DataLoader, "load_next_batch", watched_load))
        stack.enter_context(patch.object(MetricLogger, "write_metrics", watched_write))
        stack.enter_context(patch.object(sys, "argv", argv))
        if hook := job.get("without_hook"):
            stack.enter_context(patch.dict(vars(trainer)))
            delattr(trainer, hook)
        runpy.run_module("agnoload.adapters.maxtext", run_name="__main__")


if __name__ == "__main__":
    assert os.environ["DECOUPLE_GCLOUD"] == "TRUE"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if COUNT > 1:
        # JAX has no setting for this, and would listen on the address of the host's name.
        gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = gloo
        address = f"127.0.0.1:{sys.argv[4]}"
        jax.distributed.initialize(
            *(address, COUNT, RANK),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    run_all(train)
