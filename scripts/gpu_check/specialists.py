"""A real search, on small specialists that are trained here, run on the GPU and on the CPU."""

import copy
import itertools
import json
import random
import string

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from gpu_check.commands import CheckFailed

TASKS = ("first", "second")
KEYS, LABELS, STEPS = 12, 4, 150
MAX_SCORE_GAP = 0.05  # between devices, for one model: in bfloat16, close answers may fall either way


def made_up_tokenizer(size):
    """Returns a tokenizer in which each of `size` made-up words is one token."""
    words = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4)]
    fixed = ["<unk>", "</s>", "Ċ", ":", "Message", "Answer", *(f"Ġ{word}" for word in TASKS)]
    tokens = [*fixed, *(f"Ġ{word}" for word in random.Random(0).sample(words, size - len(fixed)))]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")


def write_problem(folder):
    """Writes a base, a specialist for each task, a harmful fine-tune, their data and a recipe.

    In each task, one word of a message decides its label. No plain merge survives the harmful model.
    """
    tokenizer, rng = made_up_tokenizer(128), random.Random(0)
    words = tokenizer.batch_decode([[token] for token in range(8, 128)])

    def example(task, knows):
        own, key = words[32 * TASKS.index(task) :], rng.randrange(KEYS)
        label = own[KEYS + (key if task == knows else rng.randrange(LABELS)) % LABELS]
        return {"text": "Message:" + "".join(rng.choices(words[64:], k=3)) + own[key], "label": label.strip()}

    def trained(model, draw, rate):
        model = copy.deepcopy(model)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for _ in range(STEPS):
            texts = [f"{row['text']} {row['label']}\n" for row in (draw() for _ in range(32))]
            tokens = tokenizer(texts, return_tensors="pt").input_ids
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    disable_progress_bar()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=2, bos_token_id=None, eos_token_id=1, **sizes)
    base = trained(LlamaForCausalLM(config), lambda: example(rng.choice(TASKS), None), 2e-3)
    tuned = {task: trained(base, lambda task=task: example(rng.choice(TASKS), task), 1e-3) for task in TASKS}
    tuned["harmful"] = trained(base, lambda: example(rng.choice(TASKS), None) | {"label": words[-1].strip()}, 1e-2)
    for name, model in {"base": base, **tuned}.items():
        model.to(torch.bfloat16).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    tasks = [{"name": task, "data": f"{task}.jsonl", "prompt": "{{text}}", "answer": "label"} for task in TASKS]
    for task in tasks:
        rows = [example(task["name"], task["name"]) for _ in range(200)]
        (folder / task["data"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks[0]["choices"] = [word.strip() for word in words[KEYS : KEYS + LABELS]]
    tasks[1]["generation"] = {"max_gen_toks": 8}
    stages = [
        {"name": "blend", "space": "parameters", "warm_start": 20, "candidates": 16},
        {"name": "route", "space": "data_flow", "warm_start": 2, "candidates": 8},
    ]
    recipe = {"base": "./base", "models": {name: f"./{name}" for name in tuned}, "fitness": {"tasks": tasks}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"stages": stages}, sort_keys=False))
    return folder / "recipe.yaml"


def compare_searches(commands, folder):
    """Returns what both devices found, and raises if they disagree or if the GPU stepped down."""
    recipe = write_problem(folder)

    def evomerge(device, *arguments):
        return commands.run(["-m", "evomerge", *arguments, "--device", device], simulated=device != "cpu")

    logs = {device: evomerge(device, "search", recipe, "--out", folder / device[:4]) for device in ("cuda:0", "cpu")}
    results = {device: json.loads((folder / device / "result.json").read_text()) for device in ("cuda", "cpu")}
    evomerge("cpu", "apply", folder / "cuda", "--out", folder / "rebuilt")
    rescored = evomerge("cpu", "eval", recipe, folder / "rebuilt", "--holdout", "--json")
    (on_cpu,) = json.JSONDecoder().raw_decode(rescored, rescored.index("{"))[0].values()

    scores = {device: result["holdout"]["winner"]["scores"] for device, result in results.items()}
    lines = [f"- Searched on {device}: {results[device]['verdict']}, {scores[device]}." for device in results]
    lines.append(f"- The GPU's merge, rebuilt and scored on the CPU: {on_cpu}.")
    faults = [line for line in logs["cuda:0"].splitlines() if "slower" in line]
    if {result["verdict"] for result in results.values()} != {"better"}:
        faults.append("The verdict should be 'better' on both devices.")
    if len({(each / "model.safetensors").read_bytes() for each in (folder / "cuda/model", folder / "rebuilt")}) > 1:
        faults.append("The CPU rebuilt other weights than the GPU wrote.")
    if any(abs(on_cpu[task] - scores["cuda"][task]) > MAX_SCORE_GAP for task in TASKS):
        faults.append("The devices give the same weights different scores.")
    if faults:
        raise CheckFailed("\n".join([*lines, *faults]))
    return "\n".join([*lines, "- The rebuilt weights are the same, byte for byte."])
