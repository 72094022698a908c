"""From a checkpoint to an engine on a device."""

from functools import partial

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import PAGE
from cera_wgpu.llm.architectures import ARCHITECTURES
from cera_wgpu.llm.blocks import Cache, Network
from cera_wgpu.llm.checkpoint.config import Checkpoint
from cera_wgpu.llm.checkpoint.weights import Weights
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.runner import Runner
from cera_wgpu.llm.generation.step import Limits
from cera_wgpu.runtime.ahead import compile_ahead
from cera_wgpu.runtime.device import Device

LONGEST_DEFAULT_CONTEXT = 8192
DEFAULT_CACHE_BYTES = 1 << 30
CONTEXT_STEP = 256
MOST_SEQUENCES = 128
STEP_TOKENS = 512


def assembled(
    checkpoint: Checkpoint,
    device: Device,
    precision: str,
    cache_dtype: str,
    context: int | None,
    drafter: Drafter | None,
) -> Engine:
    """A dry run with empty weights finds faults before the upload, and lets kernels compile during it."""

    def built(cache: Cache, dry_run: bool) -> Network:
        config, weights = checkpoint.config(), Weights(checkpoint.tensors, device, precision, dry_run)
        network = ARCHITECTURES[checkpoint.architecture](config, weights, cache)
        config.refuse_unread()
        weights.close()
        return network

    network = built(cache := Cache(device, cache_dtype), dry_run=True)
    trained = checkpoint.config().context
    context = context or default_context(trained, cache.token_bytes)
    limits = _limits(cache, context, network.head.shape)
    cache.check(context, limits.window_pages)
    compile_ahead(device, partial(Runner(network, cache, limits).trace_usual_steps, context))
    cache = Cache(device, cache_dtype, limits.pages, limits.window_pages, limits.slots)
    return Engine(Runner(built(cache, dry_run=False), cache, limits), limits, context, drafter, trained)


def default_context(trained: int, token_bytes: int) -> int:
    affordable = max(DEFAULT_CACHE_BYTES // max(token_bytes, 1) // CONTEXT_STEP, 1) * CONTEXT_STEP
    return min(trained, LONGEST_DEFAULT_CONTEXT, affordable)


def _limits(cache: Cache, context: int, shape: tuple[int, ...]) -> Limits:
    """The logits of a step, and the table of final states, each have to fit one binding."""
    pages, (vocabulary, width), device = ceil_div(context, PAGE), shape, cache.device
    rows = max(device.profile.binding_bytes // (4 * max(vocabulary, 4 * width + 16)), 1)
    # A discrete GPU stays far from its watchdog, but a step's buffers have to fit among the pool's idle ones.
    longer = 4 if width <= 2048 else 2 if width <= 4096 else 1
    tokens = min(STEP_TOKENS * (longer if device.adapter.kind == "discrete" else 1), pages * PAGE)
    sequences = min(MOST_SEQUENCES, max(pages, 16), rows)
    limits = Limits(
        pages, PAGE, sequences, tokens, min(STEP_TOKENS, context, rows), short_context=cache.short_context
    )
    if cache.window:  # room for a step, and for 4 to 32 whole windows: as many as make 4096 tokens
        one = ceil_div(cache.window, PAGE) + 1
        if (needed := ceil_div(tokens, PAGE) + min(max(4096 // PAGE, 4 * one), 32 * one)) < pages:
            limits = limits._replace(window=cache.window, window_pages=needed)
    if cache.state_sizes:  # 24 slots where 1 GiB holds them, and more if they are small
        size = sum(cache.state_sizes)
        wanted = max((256 << 20) // size, min((1 << 30) // size, 24), 8)
        most = device.profile.binding_bytes // max(cache.state_sizes)
        limits = limits._replace(slots=max(min(wanted, most, 3 * sequences), 2))
    return limits
