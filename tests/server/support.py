import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.assistant import user


def client_of(address, key="unused"):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, timeout=120)


def ask(client, *messages, model="assistant", **options):
    messages = [user(message) if isinstance(message, str) else message for message in messages]
    return client.chat.completions.create(
        model=model, messages=messages, **{"temperature": 0} | options
    )


def metrics(address, key=""):
    text = httpx.get(f"{address}/metrics", headers={"Authorization": f"Bearer {key or '-'}"}).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {
        " ".join([s.name.removeprefix("mindtrain_"), *s.labels.values()]): s.value for s in samples
    }
