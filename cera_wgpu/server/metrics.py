"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """Nothing here is updated for each token."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("cera_requests", "Requests, by their outcome", ["status"], registry=registry)
        self.prompt_tokens = Counter("cera_prompt_tokens", "Tokens in prompts", registry=registry)
        self.cached_tokens = Counter("cera_cached_tokens", "Those that the cache had", registry=registry)
        self.reply_tokens = Counter("cera_reply_tokens", "Tokens in replies", registry=registry)
        self.first_token = Histogram(
            "cera_first_token_seconds", "Time to a reply's first token", buckets=SECONDS, registry=registry
        )
        self.reply = Histogram("cera_reply_seconds", "Time to its last", buckets=SECONDS, registry=registry)
        self.sequences = Gauge("cera_sequences", "Replies that are running or waiting", registry=registry)
        self.pages_used = Gauge("cera_cache_pages_used", "Pages that replies hold", registry=registry)
        self.pages = Gauge("cera_cache_pages", "Pages of the KV cache", registry=registry)
