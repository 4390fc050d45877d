# Two small specialists become one model that does both jobs.
base: HuggingFaceTB/SmolLM2-135M
models:
  dates: quickstart/dates        # LoRA adapters, made by scripts/train_specialists.py
  tickets: quickstart/tickets
fitness:
  task_path: quickstart/tasks
  tasks: [dates, tickets]
  holdout: 0.3
