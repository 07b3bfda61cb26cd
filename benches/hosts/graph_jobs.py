"""Two jobs that `torch.compile` runs as CUDA graphs. Their first half covers the compiling."""

from collections.abc import Iterator

import torch
import transformers as hf

from jobs import Job, llama, step, tokens


def static_generate() -> Iterator[torch.Tensor]:
    """Decoding with a static cache, for which transformers compiles the model by itself."""
    model = llama(8).eval()
    for _ in range(12):
        lengths = {"max_new_tokens": 64, "min_new_tokens": 64}
        yield model.generate(
            tokens(8, 256),
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static",
            **lengths,
        )


def graphed_train() -> Iterator[torch.Tensor]:
    """Training under `reduce-overhead`, at two shapes that share the graphs' memory."""
    with torch.device("cuda"):
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, n_embd=1024, n_head=16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    for length in [512, 512, 512, 1024, 1024, 1024] * 6:
        torch.compiler.cudagraph_mark_step_begin()
        x = tokens(8, length)
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(x, labels=x, use_cache=False).loss
        yield step(loss, optimizer).clone()


GRAPH_JOBS: dict[str, Job] = {it.__name__: it for it in (static_generate, graphed_train)}
