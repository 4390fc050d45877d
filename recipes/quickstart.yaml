# Two small specialists that answer the same prompt in different ways, so that a plain merge falls short.
base: HuggingFaceTB/SmolLM2-135M
models:
  dates: quickstart/dates        # LoRA adapters, made by scripts/train_specialists.py
  tickets: quickstart/tickets
fitness:
  task_path: quickstart/tasks
  tasks: [dates, tickets]
  holdout: 0.3
