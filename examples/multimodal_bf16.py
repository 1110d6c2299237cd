"""Teach Whisper, a model of sound and text, to write down the notes of a tune, in bf16.

torchrun --nproc-per-node 8 examples/multimodal_bf16.py
"""

import argparse
import math

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, AutoTokenizer

import tsharded

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--out", default="runs/multimodal-bf16")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

with torch.device("meta"):
    model = AutoModelForSpeechSeq2Seq.from_config(AutoConfig.from_pretrained(args.model))
model = tsharded.shard(model, precision="bf16", weights=args.model).train()
optimizer = tsharded.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0)
torch.manual_seed(dist.get_rank())  # Each rank draws its own tunes.

tokenizer = AutoTokenizer.from_pretrained(args.model)
extractor = AutoFeatureExtractor.from_pretrained(args.model)
NAMES, HERTZ = ["low", "middle", "high"], torch.tensor([220.0, 880.0, 3520.0])


def tunes(count):
    """Spectrograms of three notes of 0.3 s each, and the tokens of the notes' names."""
    notes, rate = torch.randint(len(NAMES), (count, 3)), extractor.sampling_rate
    seconds = torch.arange(int(0.3 * rate)) / rate
    sound = torch.sin(2 * math.pi * HERTZ[notes, None] * seconds) * torch.hann_window(len(seconds))
    features = extractor(sound.flatten(1).numpy(), sampling_rate=rate, return_tensors="pt")
    texts = [" ".join(NAMES[note] for note in tune) for tune in notes]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    return features.input_features, labels[:, 1:]  # The model adds the start token itself.


for step in range(1, args.steps + 1):
    features, labels = tunes(args.batch_size)
    # Autocast keeps the loss in fp32.
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = model(input_features=features, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

tsharded.export(args.out, model, tokenizer=tokenizer)
if dist.get_rank() == 0:
    extractor.save_pretrained(args.out)
