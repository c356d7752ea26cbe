"""The timed comparisons of this library with reference implementations (peers)."""

import dataclasses
import functools
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.interleaved import compare_workers
from benchmarks.network_benchmarks import (
    CPU_INFERENCE_BATCH_SIZE,
    NetworkBenchmark,
    get_torch_modes,
)
from benchmarks.processes import (
    Command,
    Result,
    Workload,
    compare_timings,
    make_peer_command,
    make_workload_command,
    run_command,
    run_peer,
    run_workload,
)
from rankmatch_jax.networks.cpu_kernels import cpu_ops

ITERATION_FRACTIONS = [2 ** (power / 2) for power in range(-14, 1)]  # Of the default iterations.
SWEEP_RUN_COUNT = 12
ENCODERS = (("resnet18", 112), ("resnet18", 224), ("siglip2_base", 224))  # With the image size.
LARGE_IMAGE_SIZE, LARGE_IMAGE_COUNT = (4000, 3000), 32
QUICK_SETTINGS = ("recipe=quick", "data.pool_size=0")
# This model is only timed, so it gets a small teacher and little training.
COMPACT_SETTINGS = (
    "recipe=compact",
    "model.teacher=resnet18",
    "data.pool_size=50",
    "train.steps=2",
)


@dataclasses.dataclass(frozen=True)
class Comparisons:
    """Each public method runs one comparison and returns its row of results.json.

    Attributes:
      peer_python: The interpreter of the peers' environment.
      automl_python: The interpreter of AutoGluon's environment.
      data_directory: Contains pde, features and suite.
      weights_path: A safetensors file of ResNet-18 in timm's layout.
      round_count: The number of times that each implementation runs.
      has_gpu: Whether both implementations run on a GPU.
      scratch_directory: A temporary directory.
    """

    peer_python: str
    automl_python: str | None
    data_directory: Path
    weights_path: str
    round_count: int
    has_gpu: bool
    scratch_directory: Path

    @property
    def use_bfloat16(self) -> bool:
        return self.has_gpu or cpu_ops.has_bfloat16()

    def _make_peer(self, module: str, function: str, **arguments: Any) -> Workload:
        return partial(run_peer, self.peer_python, module, function, **arguments)

    def _make_torch_peers(
        self, module: str, function: str, **arguments: Any
    ) -> dict[str, Workload]:
        return {
            name: self._make_peer(module, function, mode=mode, **arguments)
            for name, mode in get_torch_modes(self.has_gpu).items()
        }

    def compare_network(self, benchmark: NetworkBenchmark) -> Result:
        """Times one RankMatch step, or the frozen features of one image."""
        commands = benchmark.make_commands(
            self.peer_python, self.scratch_directory, self.has_gpu, self.use_bfloat16
        )
        if not benchmark.unlabeled_batch_size and not self.has_gpu:
            onnx_path = self._export_model(self._train_on_flickr(*QUICK_SETTINGS))
            commands["ONNX Runtime"] = self._make_onnx_command(onnx_path)
        return compare_workers(self.round_count, commands)

    def _make_onnx_command(self, onnx_path: Path) -> Command:
        return make_peer_command(
            self.peer_python,
            "onnx_inference",
            "serve_inference",
            onnx_path=onnx_path,
            batch_size=CPU_INFERENCE_BATCH_SIZE,
        )

    def compare_sweep(self) -> Result:
        """Times a vmapped sweep against one PyTorch process per run, including startup."""
        arguments = dataclasses.asdict(NetworkBenchmark("resnet18", 112))
        arguments |= {"step_count": 480, "use_bfloat16": self.use_bfloat16}

        def run_peer_sweep(process_count: int) -> Result:
            # Without requests, the worker exits after its warmup of `2 * step_count` steps.
            workload = self._make_torch_peers(
                "images", "serve_train_step", process_count=process_count, **arguments
            )["compiled PyTorch"]
            start_time = time.perf_counter()
            with ThreadPoolExecutor(process_count) as executor:
                list(executor.map(lambda _: workload(), range(SWEEP_RUN_COUNT)))
            return {"seconds": [time.perf_counter() - start_time]}

        ours = partial(run_workload, "time_sweep", run_count=SWEEP_RUN_COUNT, **arguments)
        peers = {f"{n} processes": partial(run_peer_sweep, n) for n in (4, SWEEP_RUN_COUNT)}
        return compare_timings(self.round_count, ours, peers)

    def _train_model(
        self, table: Path, *settings: str, **environment: object
    ) -> tuple[Path, Result]:
        run_directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
        values = {"data.file": table, "data.num_labeled": 100} | dict(
            x.split("=") for x in settings
        )
        flags = [f"--workdir={run_directory}", *(f"--config.{k}={v}" for k, v in values.items())]
        return run_directory, run_command("main", "--config=custom", *flags, **environment)

    def _train_on_flickr(self, *settings: str) -> Path:
        """Returns the directory of a run on `flickr` with few test images."""
        table = self.data_directory / "suite/flickr/table.csv"
        return self._train_model(table, "data.test_fraction=0.01", *settings)[0]

    def _export_model(self, workdir: Path, *flags: str) -> Path:
        """Returns the path of a new ONNX file."""
        output = Path(tempfile.mkdtemp(dir=self.scratch_directory), "export")
        run_command("export", f"--workdir={workdir}", f"--output={output}", *flags)
        return output / "model.onnx"

    def _list_flickr_files(self, file_count: int) -> list[Path]:
        files = sorted(self.data_directory.glob("suite/flickr/images/*.jpg"))
        return [*itertools.islice(itertools.cycle(files), file_count)]

    def _compare_predict_command(
        self, workdir: Path, peer_workdir: Path, file_count: int, sample_size: int | None = None
    ) -> Result:
        """Times `predict` on JPEG files, including startup, with warm compilation caches.

        Args:
          workdir: The run that predicts.
          peer_workdir: The run whose exported graph is a peer. If it is `workdir`, PyTorch runs the
            default model's two networks, and otherwise SigLIP alone.
          file_count: The number of files.
          sample_size: If set, the peers are timed on this many files without startup, and scaled.
        """
        directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
        output = self.scratch_directory / "output.csv"
        for index, path in enumerate(self._list_flickr_files(file_count)):
            shutil.copyfile(path, directory / f"{index}.jpg")
        arguments = {
            "image_directory": directory,
            "output_path": output,
            "sample_size": sample_size,
        }
        model = {"is_ensemble": peer_workdir == workdir, "use_bfloat16": self.use_bfloat16}
        peers = self._make_torch_peers("images", "predict", **model, **arguments)
        if sample_size is None:
            peers["compiled PyTorch"]()
        if not self.has_gpu:
            peers["ONNX Runtime"] = self._make_peer(
                "onnx_inference", "predict", onnx_path=self._export_model(peer_workdir), **arguments
            )
        flags = f"--workdir={workdir}", f"--input={directory}", f"--output={output}", "--overwrite"
        return compare_timings(self.round_count, partial(run_command, "predict", *flags), peers)

    def compare_default_prediction(self) -> Result:
        """Times `predict` with the default model against the same two networks."""
        workdir = self._train_on_flickr("train.steps=1", "model.student_share=0.4")
        return self._compare_predict_command(workdir, workdir, 10_000 if self.has_gpu else 400)

    def compare_compact_prediction(self) -> Result:
        """Times `predict` with `recipe=compact` against a ridge on SigLIP 2."""
        ridge = self._train_on_flickr(
            "method=ridge", "model.backbone=siglip2_base", "data.num_labeled=10"
        )
        workdir = self._train_on_flickr(*COMPACT_SETTINGS)
        return self._compare_predict_command(workdir, ridge, 2000, None if self.has_gpu else 16)

    def compare_quantization(self, backbone: str) -> Result:
        """Times one image in the graph of `export --quantize` and in the float32 graph."""
        workdir = self._train_on_flickr(*QUICK_SETTINGS, f"model.backbone={backbone}")
        paths = {
            "ours": self._export_model(workdir, "--quantize"),
            "float32": self._export_model(workdir),
        }
        commands = {name: self._make_onnx_command(path) for name, path in paths.items()}
        report = json.loads(paths["ours"].with_suffix(".json").read_text())["quantization"]
        return compare_workers(self.round_count, commands) | {"quantization": report}

    def compare_loading(self, is_prediction: bool) -> Result:
        """Times one large JPEG file in extraction or `predict` with a trivial encoder."""
        directory, encoder, cache = (tempfile.mkdtemp(dir=self.scratch_directory) for _ in range(3))
        # Sensor noise gives an enlarged photograph the file size of a camera's.
        noise = np.random.default_rng(0).integers(12, size=(*LARGE_IMAGE_SIZE[::-1], 1), dtype="u1")
        for path in self._list_flickr_files(LARGE_IMAGE_COUNT):
            pixels = np.array(Image.open(path).convert("RGB").resize(LARGE_IMAGE_SIZE))
            Image.fromarray(pixels.clip(0, 244) + noise).save(
                f"{directory}/{path.name}", quality=90
            )
        run_workload("write_trivial_encoder", directory=encoder)
        if is_prediction:
            workdir = self._train_on_flickr(*QUICK_SETTINGS, f"model.backbone={encoder}")
            ours = make_workload_command(
                "serve_prediction", workdir=workdir, image_directory=directory
            )
        else:
            ours = make_workload_command(
                "serve_extraction", backbone=encoder, image_directory=directory
            )
        peer = make_peer_command(
            self.peer_python, "images", "serve_loading", image_directory=directory
        )
        commands = {"ours": ours.add_environment(RANKMATCH_CACHE=cache), "DataLoader": peer}
        file_mb = np.mean([path.stat().st_size for path in Path(directory).iterdir()]) / 1e6
        return compare_workers(self.round_count, commands) | {"file_mb": file_mb}

    def _fit_probe(self, table: Path, encoder: tuple[str, int]) -> tuple[Path, Result]:
        """Fits and scores the probe from an empty cache, without unlabeled images."""
        settings = *QUICK_SETTINGS, f"model.backbone={encoder[0]}", f"model.image_size={encoder[1]}"
        cache = tempfile.mkdtemp(dir=self.scratch_directory)
        run_directory, result = self._train_model(table, *settings, RANKMATCH_CACHE=cache)
        scores = json.loads((run_directory / "results.json").read_text())
        error, constant = (next(iter(scores[key].values())) for key in ("test", "constant"))
        return run_directory, result | {"error": error, "constant": constant, "encoder": encoder}

    def compare_time_to_error(self, dataset_name: str, baseline: str) -> Result:
        """Times probes on successive `ENCODERS` until one reaches the test error of `baseline`.

        All probe fits are timed; the learning rate search of fine-tuning is not. `ratio` is None if
        no probe reaches that error, or if `baseline` is no better than a constant.
        """
        table = self.data_directory / "suite" / dataset_name / "table.csv"
        splits_path = self._fit_probe(table, ENCODERS[0])[0] / "splits.csv"
        arguments: dict[str, Any] = {"table_path": table, "splits_path": splits_path}
        if baseline == "fine-tuning":
            arguments |= {"weights_path": self.weights_path, "use_bfloat16": self.use_bfloat16}
            rate = self._make_peer("fine_tuning", "select_learning_rate", **arguments)()["rate"]
            peer = self._make_peer("fine_tuning", "fit_and_score", learning_rate=rate, **arguments)
        else:
            peer = partial(
                run_peer, str(self.automl_python), "automl", "fit_and_score", **arguments
            )
        baseline_results: list[Result] = []

        def run_baseline() -> Result:
            baseline_results.append(peer())
            return baseline_results[-1]

        def run_probes() -> Result:
            results = []
            for encoder in ENCODERS:
                _, result = self._fit_probe(table, encoder)
                results.append(result)
                if result["error"] <= baseline_results[0]["error"]:
                    break
            return result | {
                "seconds": [sum(x["seconds"][0] for x in results)],
                "cpu_seconds": sum(x["cpu_seconds"] for x in results),
            }

        row = compare_timings(self.round_count, run_probes, {baseline: run_baseline})
        is_comparable = row["ours"]["error"] <= row["peer"]["error"] < row["ours"]["constant"]
        return row if is_comparable else row | {"ratio": None, "cpu_ratio": None}

    def compare_augmentation(self) -> Result:
        """Times the augmentation of one RankMatch batch."""
        arguments: dict[str, Any] = {
            "image_size": 224,
            "step_count": 100 if self.has_gpu else 30,
            "window_count": 3,
        }
        ours = partial(run_workload, "time_augmentation", **arguments)
        peers = {"Pillow": self._make_peer("images", "time_augmentation", **arguments)}
        return compare_timings(self.round_count, ours, peers)

    def compare_clss(self) -> Result:
        """Times ten CLSS runs. On a CPU, both implementations use one process per core."""
        arguments: dict[str, Any] = dict(
            data_directory=self.data_directory / "pde", window_count=3, step_count=500
        )
        cores = [None] if self.has_gpu else sorted(os.sched_getaffinity(0))[:10]

        def run_on_all_cores(workload: Callable[..., Result]) -> Result:
            def run_shard(index: int) -> Result:
                return workload(core=cores[index], seeds=[*range(index, 10, len(cores))])

            with ThreadPoolExecutor(len(cores)) as executor:
                results = executor.map(run_shard, range(len(cores)))
                return max(results, key=lambda result: sum(result["seconds"]))

        ours = partial(run_on_all_cores, partial(run_workload, "time_clss", **arguments))
        peers = {
            name: partial(run_on_all_cores, workload)
            for name, workload in self._make_torch_peers("clss", "time_clss", **arguments).items()
        }
        return compare_timings(self.round_count, ours, peers)

    def compare_solver(self, dataset_name: str, method: str) -> Result:
        """Times a solver against PyLDL's at an equal KL divergence.

        The target is the larger of the two KL divergences at the default settings, and each
        implementation runs the fewest iterations that reach it. `ratio` is None if the target is
        within 5% of a constant's. A peer that takes more than 100 seconds runs only once.
        """
        path = self.data_directory / f"features/{dataset_name}.mat"
        workloads: tuple[Any, Any] = (
            partial(run_workload, "time_solver", data_path=path, method=method),
            self._make_peer("solvers", "time_solver", data_path=path, method=method),
        )
        trials: list[Any] = [functools.cache(workload) for workload in workloads]
        default_kl = [trial(iteration_fraction=1)["kl"] for trial in trials]
        constant_kl = trials[0](iteration_fraction=1)["constant_kl"]
        target_kl = max(default_kl) * (1 + 1e-6)
        scores = {"default_kl": default_kl, "constant_kl": constant_kl}
        if target_kl > 0.95 * constant_kl:
            return {"ratio": None} | scores
        fractions = [
            1
            if kl == max(default_kl)
            else next(
                f for f in ITERATION_FRACTIONS if trial(iteration_fraction=f)["kl"] <= target_kl
            )
            for trial, kl in zip(trials, default_kl, strict=True)
        ]
        is_slow = trials[1](iteration_fraction=fractions[1])["seconds"][0] > 100
        ours = partial(workloads[0], iteration_fraction=fractions[0])
        peer = partial(trials[1] if is_slow else workloads[1], iteration_fraction=fractions[1])
        round_count = 1 if is_slow else self.round_count
        row = compare_timings(round_count, ours, {"PyLDL": peer})
        return row | scores | {"efforts": fractions, "rounds": round_count}

    def compare_loss(self) -> Result:
        """Checks that both implementations compute the same RankMatch loss on one batch."""
        batch_path = self.scratch_directory / "batch.safetensors"
        paths: dict[str, Any] = {"batch_path": batch_path, "weights_path": self.weights_path}
        loss = run_workload("compute_loss", **paths)["loss"]
        peer_loss = self._make_peer("images", "compute_loss", **paths)()["loss"]
        if abs(loss / peer_loss - 1) > 1e-4:
            raise RuntimeError(f"The loss is {loss}. Expected the peer's loss, {peer_loss}.")
        return {"ratio": None, "ours": {"loss": loss}, "peer": {"loss": peer_loss}}
