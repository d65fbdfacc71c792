"""``sparse-attn convert``: warm up indexers for a dense MLA model, save them, and evaluate them."""

from dataclasses import asdict, dataclass

import torch

from sparse_attn import sparsify
from sparse_attn.cli.evaluate import indexer_settings, report
from sparse_attn.cli.run import Run, RunFlags
from sparse_attn.cli.terminal import console
from sparse_attn.distill.indexer import IndexerCourse
from sparse_attn.hf import export_v32
from sparse_attn.hf.export import check_exportable
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.indexers import INDEXER_FILE, check_convertible, open_indexers

EXPORT_FOLDER = "model"


@dataclass(frozen=True)
class Recipe:
    """What decides the indexers, beside the model and the text."""

    budget: int | None
    heads: int | None
    seed: int


def convert(flags: RunFlags, recipe: Recipe, *, learning_rate: float | None, export: bool) -> None:
    run, out = Run(flags, {"kind": "indexer"} | asdict(recipe)), flags.out
    outline = flags.source.outline()
    check_convertible(find_decoder(outline))
    if export:
        check_exportable(outline)
        if (out / EXPORT_FOLDER).exists() and not run.checkpoint.path.exists():
            raise ValueError(f"--export would replace {out / EXPORT_FOLDER}; choose another --out")
    with run.claim(INDEXER_FILE, "indexers"):
        model = flags.source.model()
        if recipe.heads:
            model.config.index_n_heads = recipe.heads
        torch.manual_seed(recipe.seed)
        indexers = open_indexers("new", find_decoder(model), recipe.budget)
        course = IndexerCourse(
            model, run.tokenizer, indexers, **run.reading, seed=recipe.seed, learning_rate=learning_rate
        )
        run.train(course)
        if not run.leads:
            return
        file = course.finish().save(out / INDEXER_FILE)
        run.announce(file)
        report(flags.source, model, indexer_settings(model, [str(file)]), run.haystacks, out)
        if export:
            del model, course
            export_v32(sparsify(flags.source.as_stored(), indexer=file), out / EXPORT_FOLDER)
            run.tokenizer.save_pretrained(out / EXPORT_FOLDER)
            console().print(f"Exported a deepseek_v32 checkpoint to {str(out / EXPORT_FOLDER)!a}.")
    console().print(f"Load them with: sparse_attn.sparsify(model, indexer={str(file)!a})")
