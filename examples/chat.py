"""Starts a cluster, streams one answer with the openai client and shows its handoff: python examples/chat.py"""

import re
import subprocess
import sys
from pathlib import Path

import openai

CONFIG = Path(__file__).parents[1] / "configs" / "demo.yaml"


def ask(url, question):
    client = openai.OpenAI(base_url=url, api_key="unused", http_client=openai.DefaultHttpxClient(trust_env=False))
    model = client.models.list().data[0].id
    print(f"\n> {question}\n")
    messages = [{"role": "user", "content": question}]
    for chunk in client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=96, stream=True
    ):
        print(chunk.choices[0].delta.content, end="", flush=True)

    handoff = chunk.disagg  # the last chunk has it
    if handoff["fallback"]:
        sys.exit(f"\n\nThere was no handoff: {handoff['fallback']}")
    print(f"\n\nhandoff {handoff['handoff_id']}, {handoff['prefill_worker']} to {handoff['decode_worker']}")
    print(f"  size  {(handoff['kv_bytes'] + handoff['state_bytes']) / 2**20:.2f} MiB")
    print(f"  path  {handoff['transport']}")
    print(f"  time  {handoff['transfer_ms']:.1f} ms to commit, after {handoff['prefill_ms']:.0f} ms of prefill")


with subprocess.Popen([sys.executable, "-m", "disagg", "up", CONFIG], stdout=subprocess.PIPE, text=True) as cluster:
    try:
        serving = re.search(r"http://\S+", cluster.stdout.readline())
        if not serving:
            sys.exit(cluster.wait())  # it has said why
        ask(serving[0], " ".join(sys.argv[1:]) or "Why is the sky blue? Answer in two sentences.")
    finally:
        cluster.terminate()
