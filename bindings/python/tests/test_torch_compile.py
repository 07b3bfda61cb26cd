"""The compiler, and the ways in which transformers generates with graphs."""

import importlib.util

import pytest

from pytorch import installed, kept, torch

# Importing it may start CUDA, which only a test's own process may do.
needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)
GREEDY = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}


def formula(x):
    return (x.sin() @ x).relu().sum(0)


@installed
def test_a_compiled_function_and_its_gradient_are_right():
    torch._inductor.config.compile_threads = 1
    x = torch.randn(256, 256, device="cuda", requires_grad=True)
    outputs = torch.compile(formula)(x), formula(x)
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in outputs]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def model_and_its_tokens():
    """The tokens are a prompt of eight, and what follows it with no graphs."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, eos_token_id=None
    )
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    return model, model.generate(torch.randint(1, 512, (3, 8), device="cuda"), **GREEDY)


@needs_transformers
@installed
def test_generating_with_a_static_cache_gives_the_same_tokens():
    torch._inductor.config.compile_threads = 1
    model, tokens = model_and_its_tokens()
    for _ in range(2):
        assert model.generate(tokens[:, :8], cache_implementation="static", **GREEDY).equal(tokens)
    assert kept() > 0


@needs_transformers
@installed
def test_continuous_batching_with_graphs_gives_the_same_tokens():
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model, tokens = model_and_its_tokens()
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, use_cuda_graph=True)
    settings = GenerationConfig(**GREEDY, eos_token_id=-1)
    outputs = model.generate_batch(
        tokens[:, :8].tolist(), settings, batching, persistent_manager=True
    )
    assert [it.generated_tokens for it in outputs.values()] == tokens[:, 8:].tolist()
    assert kept() > 0
