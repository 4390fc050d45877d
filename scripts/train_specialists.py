"""Trains the examples' LoRA specialists, or those that are named, each on the training split of its generated task."""

import json
import runpy
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M"
FOLDER = Path(__file__).resolve().parent.parent / "recipes" / "quickstart"
PROMPT = "Text: {}\nAnswer:"  # the same for both, so that the specialists disagree and a plain merge falls short
LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
STEPS, BATCH = 120, 16


def answer_loss(model, tokenizer, prompts, answers):
    texts = [f"{prompt} {answer}\n" for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(tokenizer.encode(prompt))] = -100
    return model(**batch, labels=labels).loss


def train(kind, documents):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16), LoraConfig(**LORA))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for step in range(STEPS):
        rows = documents[step * BATCH : (step + 1) * BATCH]
        loss = answer_loss(model, tokenizer, [PROMPT.format(text) for text in rows["text"]], rows["label"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 0:
            print(f"{kind}: step {step}, loss {loss.item():.3f}", flush=True)
    return get_peft_model_state_dict(model)


def main():
    load = runpy.run_path(str(FOLDER / "tasks" / "quickstart_data.py"))["load"]
    for kind in sys.argv[1:] or ("dates", "tickets", "polite"):
        tensors = train(kind, load(kind)["train"])
        (FOLDER / kind).mkdir(exist_ok=True)
        save_file({name: t.bfloat16() for name, t in tensors.items()}, FOLDER / kind / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "base_model_name_or_path": BASE, **LORA}
        (FOLDER / kind / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main()
