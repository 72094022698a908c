"""From a checkpoint to an engine on a device."""

from functools import partial

from cera_wgpu.kernels.cache import PAGE
from cera_wgpu.llm.architectures import ARCHITECTURES, Network
from cera_wgpu.llm.blocks import Cache
from cera_wgpu.llm.generation.drafts import Drafter
from cera_wgpu.llm.generation.engine import Engine
from cera_wgpu.llm.generation.runner import Runner
from cera_wgpu.llm.generation.scheduler import Limits
from cera_wgpu.llm.loading.checkpoint import Checkpoint
from cera_wgpu.llm.loading.weights import Weights
from cera_wgpu.runtime.ahead import compile_ahead
from cera_wgpu.runtime.device import Device

LONGEST_DEFAULT_CONTEXT = 8192
DEFAULT_CACHE_BYTES = 1 << 30
CONTEXT_STEP = 256
MOST_SEQUENCES = 128
STEP_TOKENS, LONG_STEP_TOKENS = 512, 2048  # the latter on a discrete GPU, which stays far from its watchdog


def assembled(
    checkpoint: Checkpoint,
    device: Device,
    precision: str,
    cache_dtype: str,
    context: int | None,
    drafter: Drafter | None,
) -> Engine:
    """A rehearsal with empty weights finds faults before the upload, and lets kernels compile during it."""

    def built(tokens: int, rehearsal: bool) -> tuple[Network, Cache]:
        weights, cache = (
            Weights(checkpoint.tensors, device, precision, rehearsal),
            Cache(device, cache_dtype, tokens),
        )
        network = ARCHITECTURES[checkpoint.config.architecture](checkpoint.config, weights, cache)
        weights.close()
        return network, cache

    network, cache = built(1, rehearsal=True)
    context = context or default_context(checkpoint.config.context, cache.token_bytes)
    cache.check(context)
    limits = _limits(device, context, network.head.shape)
    compile_ahead(device, partial(Runner(network, cache, limits).trace_usual_steps, context))
    return Engine(Runner(*built(context, rehearsal=False), limits), limits, context, drafter)


def default_context(trained: int, token_bytes: int) -> int:
    affordable = max(DEFAULT_CACHE_BYTES // max(token_bytes, 1) // CONTEXT_STEP, 1) * CONTEXT_STEP
    return min(trained, LONGEST_DEFAULT_CONTEXT, affordable)


def _limits(device: Device, context: int, shape: tuple[int, ...]) -> Limits:
    """The logits of a step, and the table of final states, each have to fit one binding."""
    pages, (vocabulary, width) = -(-context // PAGE), shape
    rows = max(device._capabilities.binding_bytes // (4 * max(vocabulary, 4 * width + 16)), 1)
    tokens = LONG_STEP_TOKENS if device.adapter.kind == "discrete" else STEP_TOKENS
    sequences = min(MOST_SEQUENCES, max(pages, 16), rows)
    return Limits(pages, PAGE, sequences, min(tokens, pages * PAGE), min(STEP_TOKENS, context, rows))
