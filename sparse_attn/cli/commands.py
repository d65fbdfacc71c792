"""One record for each command: its name, its help, its flags and a ``run``.

To add a command, write its record and list it in ``COMMANDS``. A ``run`` checks its flags first and imports
the work afterwards, so that ``--help`` and mistakes do not wait for transformers.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from cyclopts import Parameter

from sparse_attn.cli import flags
from sparse_attn.cli.flags import SEVERAL, Amount, Count, Counts, Dtype, PassedOn, counting, one_of
from sparse_attn.evals import EXAMPLE_GATE, EXAMPLE_MODEL
from sparse_attn.evals.facts import TASKS
from sparse_attn.evals.haystack import MAX_SAMPLES
from sparse_attn.evals.text import read_text
from sparse_attn.gates import curve
from sparse_attn.gates.mlp import CODE_WIDTHS
from sparse_attn.layout import BLOCK_SIZES

MAX_BATCH = 65_536
DEFAULT_TOLERANCE = 0.01


class Command(Protocol):
    def run(self) -> None: ...


@dataclass(kw_only=True)
class Demo:
    """Hide facts in a long text, and compare dense with sparse attention on it."""

    model: str | None = None
    """A deepseek_v32 model. By default the checkout's example."""
    gate: str | None = None
    """A gate's file, folder or hub id, or 'mean'. By default the example's, for the example model."""

    def run(self) -> None:
        if self.model is None and not EXAMPLE_MODEL.is_dir():
            raise ValueError(
                "the example model is not installed with the package; "
                "pass --model with the path of examples/tiny-dsa in a checkout"
            )
        gate = self.gate or (str(EXAMPLE_GATE) if self.model is None else None)
        flags.check_gate_path(gate)
        source = flags.ModelFlags(model=self.model or str(EXAMPLE_MODEL)).source()
        from sparse_attn.cli.demo import demo

        demo(source, gate)


@dataclass(kw_only=True)
class Chat(flags.AnsweringFlags, flags.LoadingFlags):
    """Read a document once, and answer questions about it."""

    model: str = field(kw_only=False)
    """A folder or a hub id, of an instruct model or an adapter for one."""
    document: Path
    """The text to read."""
    question: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """May be repeated. By default each line of standard input is one."""
    max_new_tokens: Count = 1024
    """The longest answer."""

    def run(self) -> None:
        document = read_text(self.document, self.encoding)
        sparsity = self.sparsity()
        source = self.loading()
        from sparse_attn.cli.chat import chat, typed_questions

        questions = self.question or typed_questions()
        chat(source, document, questions, new_tokens=self.max_new_tokens, sparsity=sparsity)


@dataclass(kw_only=True)
class Generate(flags.AnsweringFlags, flags.ModelFlags):
    """Continue a prompt greedily, with sparse attention."""

    prompt_file: Path
    """The text to continue."""
    max_new_tokens: Count = 128
    """The longest answer."""

    def run(self) -> None:
        prompt = read_text(self.prompt_file, self.encoding).removesuffix("\n")  # editors add that one
        sparsity = self.sparsity()
        source = self.source()
        from sparse_attn.cli.generate import generate

        generate(source, prompt, new_tokens=self.max_new_tokens, sparsity=sparsity)


@dataclass(kw_only=True)
class Serve:
    """Run vLLM's OpenAI-compatible server with sparse attention.

    Other flags go to `vllm serve`, after the model. Without --host, it listens on 127.0.0.1.
    """

    model: str = field(kw_only=False)
    """A folder or a hub id."""
    vllm_flags: PassedOn = field(default=(), kw_only=False)
    gate: str | None = None
    """A gate's file, folder or hub id, 'keys' or 'mean'. By default the saved one, else 'keys'."""
    budget: Count | None = None
    """Tokens that a query attends to. By default the saved number, else the gate's."""
    tolerance: Amount | None = None
    """In the place of a budget, the mean KL divergence from dense attention to accept. By default 0.003."""
    candidates: Count | None = None
    """Tokens that a gate passes on to the indexer. By default the gate's."""

    def run(self) -> None:
        flags.check_gate_path(self.gate)
        flags.check_model_path(self.model)
        from sparse_attn.vllm.server import serve

        options = {name: getattr(self, name) for name in ("gate", "budget", "tolerance", "candidates")}
        serve(self.model, {name: one for name, one in options.items() if one is not None}, self.vllm_flags)


@dataclass(kw_only=True)
class Precompile(flags.KernelFlags, flags.ModelFlags):
    """Build a model's kernels in parallel, so that its first use does not wait for them."""

    model: str
    """A folder or a hub id, or a .json file with the fields of an NSAConfig."""
    dtype: Dtype | None = None
    """Of the model when it runs. By default the checkpoint's."""
    arch: Literal["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a", "gfx942"] | None = None
    """The GPU to build for. By default this machine's."""
    training: bool = False
    """Build the kernels of the backward pass and of the indexers' loss too."""

    def run(self) -> None:
        options: dict[str, Any] = {"dtype": self.dtype, "arch": self.arch, "training": self.training}
        options["kv_cache"] = self.kv_cache or "auto"
        if self.model.endswith(".json"):
            if self.gate or self.indexer:
                raise ValueError(f"{self.model} names an NSA layer, which takes no --gate and no --indexer")
            from sparse_attn.cli.precompile import precompile_nsa

            precompile_nsa(Path(self.model), **options)
            return
        self.check_paths()
        source = self.source()
        from sparse_attn.cli.precompile import precompile

        precompile(source, gate=self.gate, indexer=self.indexer, **options)


@dataclass(kw_only=True)
class Distill(flags.TrainingFlags):
    """Train and calibrate a gate for a frozen model. Repeat the command to resume it."""

    budget: Count | None = None
    """Tokens that the gate keeps unless told otherwise. By default, what a tolerance needs."""
    kind: Literal["mlp", "plas"] = "mlp"
    """Of the gate."""
    block_size: Annotated[int | None, one_of(BLOCK_SIZES)] = None
    """Tokens in a block. By default 16."""
    width: Annotated[int | None, one_of(CODE_WIDTHS)] = None
    """Bytes of a code. By default 32; 16 for narrow heads, and 64 in front of an indexer."""

    def run(self) -> None:
        training = self.training()
        from sparse_attn.cli.reports import print_distillation
        from sparse_attn.distill import distill_gate

        done = distill_gate(
            **training, budget=self.budget, kind=self.kind, block_size=self.block_size, width=self.width
        )
        print_distillation(done, "gate")


@dataclass(kw_only=True)
class Calibrate(flags.TextFlags, flags.LoadingFlags):
    """Measure a gate's error on a model and a text, so that a tolerance holds for them."""

    out: Path
    """A file or folder for the calibrated gate. It may be where the gate is now."""
    gate: str = "keys"
    """A gate's file, folder or hub id, 'keys' or 'mean'."""
    length: Count | None = None
    """Tokens in a sample. By default 32768, and on a CPU 4096."""
    windows: Annotated[int, counting(curve.MAX_SAMPLES)] = curve.DEFAULT_SAMPLES
    """Samples of the text. One of another kind is added, and the hardest decides."""

    def run(self) -> None:
        flags.check_gate_path(self.gate)
        text = self.text()
        source = self.loading()
        from sparse_attn.cli.reports import print_calibration
        from sparse_attn.evals import calibrate

        gate = calibrate(source, self.gate, text=text, length=self.length, samples=self.windows, out=self.out)
        print_calibration(gate, self.out)


@dataclass(kw_only=True)
class Convert(flags.TrainingFlags):
    """Train indexers for a frozen dense MLA model. Repeat the command to resume it."""

    budget: Count | None = None
    """Their index_topk. By default the config's, else 2048."""
    heads: Count | None = None
    """Of an indexer. By default the config's, else 16 to 64."""
    learning_rate: Amount | None = None
    """At its peak. By default it follows from the hidden size."""
    export: bool = False
    """Also save a deepseek_v32 checkpoint, in the subfolder `model` of --out."""

    def run(self) -> None:
        training = self.training()
        from sparse_attn.cli.reports import print_distillation
        from sparse_attn.distill import distill_indexers

        done = distill_indexers(
            **training,
            budget=self.budget,
            heads=self.heads,
            learning_rate=self.learning_rate,
            export=self.export,
        )
        print_distillation(done, "indexer")


@dataclass(kw_only=True)
class Eval(flags.TextFlags, flags.LoadingFlags):
    """Compare dense with sparse attention: KL divergence, perplexity, and retrieval of planted facts."""

    gate: Annotated[tuple[str, ...], SEVERAL] = ()
    """Each a gate's file, folder or hub id, 'keys' or 'mean'. Without an indexer, by default 'keys'."""
    indexer: Annotated[tuple[str, ...], SEVERAL] = ()
    """Each a file or folder of indexers from `sparse-attn convert`."""
    budgets: Counts = ()
    """Tokens that a query attends to. By default the model's, else the gate's."""
    tolerances: Annotated[tuple[float, ...], SEVERAL] = ()
    """Each a mean KL divergence to ask the gates for."""
    candidates: Count | None = None
    """Tokens that a gate passes on to the indexer. By default the gate's."""
    reuse: Counts = (1,)
    """Layers in a row that share one indexer's selection. By default 1."""
    lengths: Counts = ()
    """Tokens in a sample. By default 32768, and on a CPU 4096."""
    windows: Annotated[int, counting(MAX_SAMPLES)] = 6
    """Samples of each length."""
    tasks: Annotated[tuple[str, ...], SEVERAL, one_of(TASKS)] = ()
    """By default all, and 'chat' only for a model with a chat template."""
    out: Path | None = None
    """A folder for results.json, depths.png and budgets.png."""

    def run(self) -> None:
        for gate in self.gate:
            flags.check_gate_path(gate)
        for indexer in self.indexer:
            flags.check_indexer_path(indexer)
        text = self.text()
        source = self.loading()
        from sparse_attn.cli.reports import print_evaluation
        from sparse_attn.evals import evaluate

        evaluation = evaluate(
            source,
            text=text,
            gates=self.gate,
            indexers=self.indexer,
            budgets=self.budgets,
            tolerances=self.tolerances,
            candidates=self.candidates,
            reuse=self.reuse,
            lengths=self.lengths,
            samples=self.windows,
            tasks=self.tasks or None,
            out=self.out,
        )
        print_evaluation(evaluation)


@dataclass(kw_only=True)
class Bench(flags.SparsityFlags, flags.LoadingFlags):
    """Time a whole model's prefill and decode, dense and sparse, and compare their logits if asked."""

    batch_sizes: Annotated[Counts, counting(MAX_BATCH)] = (1,)
    """Rows. By default 1."""
    input_lengths: Counts = ()
    """Tokens of a row's prompt. By default up to 32768, and on a CPU 4096."""
    output_lengths: Counts = (32,)
    """Decode steps. By default 32."""
    check: bool = False
    """Also compare the logits, and fail if they differ."""
    tolerance: Amount | None = None
    """The largest mean KL divergence that passes --check, in nats. By default 0.01."""
    out: Path | None = None
    """JSON Lines, to which each case is appended."""

    def run(self) -> None:
        if self.tolerance and not self.check:
            raise ValueError(f"--tolerance is for --check, got {self.tolerance} without it; add --check")
        sparsity = self.sparsity()
        source = self.loading()
        from sparse_attn.cli.bench import bench

        bench(
            source,
            sparsity,
            batch_sizes=self.batch_sizes,
            input_lengths=self.input_lengths,
            output_lengths=self.output_lengths,
            tolerance=(self.tolerance or DEFAULT_TOLERANCE) if self.check else None,
            out=self.out,
        )


COMMANDS = (Chat, Demo, Generate, Serve, Precompile, Distill, Calibrate, Convert, Eval, Bench)
