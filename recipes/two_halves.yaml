# Each specialist has half of a skill: one knows a ticket's team, and one answers other questions in a polite sentence.
# An answer counts only if it names the right team in that sentence, so no source can teach it.
base: HuggingFaceTB/SmolLM2-135M
models:
  tickets: quickstart/tickets    # LoRA adapters, made by scripts/train_specialists.py
  polite: quickstart/polite
fitness:
  task_path: quickstart/tasks
  tasks: [polite_tickets]
  holdout: 0.3
