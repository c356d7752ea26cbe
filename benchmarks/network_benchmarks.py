"""The train steps and the feature extraction that are compared with PyTorch on every device."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import Command, make_peer_command, make_workload_command

CPU_INFERENCE_BATCH_SIZE = 8


@dataclasses.dataclass(frozen=True)
class NetworkBenchmark:
    """The arguments of `serve_train_step` or `serve_features`, which both implementations have.

    Attributes:
      backbone: A value of `model.backbone`.
      image_size: The side of an image in pixels.
      batch_size: The number of labeled images in a step, or of images in a GPU's batch of features.
      unlabeled_batch_size: The number of unlabeled images in a step; 0 for frozen features.
      weak_view_count: The number of weak views of each unlabeled image.
      lora_rank: The rank of the adapters; 0 to train the whole backbone.
    """

    backbone: str
    image_size: int
    batch_size: int = 32
    unlabeled_batch_size: int = 32
    weak_view_count: int = 2
    lora_rank: int = 0

    def shrink_inputs(self) -> "NetworkBenchmark":
        """Returns the benchmark with two images of four ViT patches."""
        return dataclasses.replace(
            self,
            image_size=self.image_size // 7 if self.image_size == 224 else 28,
            batch_size=2,
            unlabeled_batch_size=min(self.unlabeled_batch_size, 2),
        )

    def make_commands(
        self,
        peer_python: str,
        scratch_directory: Path,
        has_gpu: bool,
        use_bfloat16: bool,
        xla_flag_variants: Sequence[str] = (),
    ) -> dict[str, Command]:
        """Returns the commands of the workers by name. A step has one of ours for each variant."""
        function, arguments = "serve_train_step", dataclasses.asdict(self)
        if not self.unlabeled_batch_size:
            function, xla_flag_variants = "serve_features", ()
            arguments = {name: arguments[name] for name in ("backbone", "image_size")}
            arguments["batch_size"] = self.batch_size if has_gpu else CPU_INFERENCE_BATCH_SIZE
        arguments |= {"step_count": 20 if has_gpu else 1, "use_bfloat16": use_bfloat16}
        commands = {
            f"ours {flags}".strip(): make_workload_command(function, **arguments).add_environment(
                XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip(),
                XLA_PYTHON_CLIENT_PREALLOCATE="false",
                RANKMATCH_CACHE=tempfile.mkdtemp(dir=scratch_directory),
            )
            for flags in ("", *xla_flag_variants)
        }
        for name, mode in get_torch_modes(has_gpu).items():
            command = make_peer_command(peer_python, "images", function, mode=mode, **arguments)
            commands[name] = command.add_environment(TORCHINDUCTOR_COMPILE_THREADS=4)
        return commands


def get_torch_modes(has_gpu: bool) -> dict[str, str]:
    """Returns the argument `mode` of each PyTorch peer. "reduce-overhead" uses CUDA graphs."""
    compiled_mode = "reduce-overhead" if has_gpu else "default"
    return {"eager PyTorch": "eager", "compiled PyTorch": compiled_mode}


NETWORK_BENCHMARKS = {
    "Step, ResNet-18, 112 px": NetworkBenchmark("resnet18", 112),
    "Step, DINOv2-small, 112 px": NetworkBenchmark("dinov2_small", 112),
    "Step, ResNet-50, 224 px": NetworkBenchmark("resnet50", 224),
    "Frozen features, SigLIP-base": NetworkBenchmark(
        "siglip2_base", 224, batch_size=128, unlabeled_batch_size=0
    ),
    "Step, SigLIP-base with LoRA": NetworkBenchmark(
        "siglip2_base", 224, batch_size=16, unlabeled_batch_size=48, weak_view_count=1, lora_rank=16
    ),
}
