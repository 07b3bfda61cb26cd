"""Seven PyTorch jobs that stress an allocator in different ways. Each yields once a step.

Their weights are random. `benches/traces` holds their allocation histories.
"""

import itertools
import random
from collections.abc import Callable, Iterator

import peft
import torch
import torchvision
import transformers as hf

Job = Callable[[], Iterator[torch.Tensor]]
JOBS: dict[str, Job] = {}

hf.logging.set_verbosity_error()
# It builds a plan for each shape, which would swamp the timings.
torch.backends.cuda.enable_cudnn_sdp(False)


def job(steps: Job) -> Job:
    JOBS[steps.__name__] = steps
    return steps


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(0, 32000, (batch, length), device="cuda")


def llama(layers: int) -> torch.nn.Module:
    config = hf.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=16,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return hf.LlamaForCausalLM(config).bfloat16()


def step(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@job
def gpt2_train() -> Iterator[torch.Tensor]:
    """Full training at one fixed shape: the easy case for every caching allocator."""
    with torch.device("cuda"):
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for _ in range(12):
        x = tokens(8, 1024)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x, labels=x, use_cache=False).loss
        yield step(loss, optimizer)


@job
def lora_varlen() -> Iterator[torch.Tensor]:
    """LoRA with activation recomputation, and another sequence length at every step."""
    model = llama(12)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    ).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    for _ in range(24):
        x = tokens(16, random.randint(200, 2000))
        yield step(model(x, labels=x, use_cache=False).loss, optimizer)


@job
def llm_generate() -> Iterator[torch.Tensor]:
    """Decoding with a key-value cache that is copied into a longer tensor at every token."""
    model = llama(8).eval()
    for _ in range(8):
        x = tokens(random.choice([16, 32, 48, 64]), random.randint(200, 1500))
        yield model.generate(
            x, max_new_tokens=24, min_new_tokens=24, do_sample=False, pad_token_id=0
        )


@job
def resnet_multires() -> Iterator[torch.Tensor]:
    """Convolutions at several image sizes, with cuDNN's short-lived workspaces."""
    with torch.device("cuda"):
        model = torchvision.models.resnet50()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for side in [160, 224, 192, 288, 256, 320, 224, 160, 320, 288, 192, 256] * 2:
        x = torch.randn(128, 3, side, side, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        yield step(loss, optimizer)


@job
def moe_train() -> Iterator[torch.Tensor]:
    """A mixture of experts: tensor sizes depend on the data."""
    config = hf.MixtralConfig(
        vocab_size=32000,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    config._experts_implementation = "eager"
    with torch.device("cuda"):
        model = hf.MixtralForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(16):
        x = tokens(16, random.choice([1024, 1536, 2048]))
        yield step(model(x, labels=x, use_cache=False).loss, optimizer)


@job
def serve_streams() -> Iterator[torch.Tensor]:
    """One model served from eight streams, one request after another."""
    model = llama(6).eval()
    streams = [torch.cuda.Stream() for _ in range(8)]
    torch.cuda.synchronize()
    for _ in range(96):
        stream = random.choice(streams)
        with torch.cuda.stream(stream), torch.no_grad():
            out = (
                model(
                    tokens(random.randint(1, 16), random.choice([256, 512, 1024, 2048])),
                    use_cache=False,
                )
                .logits[:, -1]
                .float()
                .mean()
            )
        stream.synchronize()
        yield out


@job
def prefetch_streams() -> Iterator[torch.Tensor]:
    """Weights copied on a side stream and used on the main one, held by record_stream."""
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    widths = [4096, 6144, 8192, 5120] * 6
    stored = [
        torch.randn(a, b, device="cuda", dtype=torch.bfloat16) / a**0.5
        for a, b in itertools.pairwise(widths)
    ]
    side.wait_stream(main)
    for _ in range(40):
        x = torch.randn(random.randint(4096, 16384), widths[0], device="cuda", dtype=torch.bfloat16)
        for source in stored:
            with torch.cuda.stream(side):
                weight = source.clone()
            main.wait_stream(side)
            weight.record_stream(main)
            x = x @ weight
        yield x.float().mean()
