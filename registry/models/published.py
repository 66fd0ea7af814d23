"""What genai-prices' table says that a cloud model can do. The table is a file, so no network is used."""

from functools import lru_cache

from registry.core.descriptors import ModelCapabilities


@lru_cache(1024)
def published_capabilities(source: str, name: str) -> ModelCapabilities:
    import genai_prices

    try:
        model = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=source).model
    except LookupError:
        return ModelCapabilities()
    return ModelCapabilities(context_window=model.context_window)
