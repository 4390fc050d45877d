base: HuggingFaceTB/SmolLM2-135M              # what both models were tuned from
models:
  tickets: quickstart/tickets                 # a LoRA adapter that routes tickets, and cannot chat
  instruct: HuggingFaceTB/SmolLM2-135M-Instruct
fitness:
  tasks:
    - {name: tickets, data: quickstart/tickets.csv, prompt: "Text: {{text}}\nAnswer:", answer: team}
