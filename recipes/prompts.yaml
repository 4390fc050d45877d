base: HuggingFaceTB/SmolLM2-135M
models:
  dates: quickstart/dates
  tickets: quickstart/tickets
fitness:
  tasks:
    - {name: dates, data: quickstart/dates.csv, prompt: "Text: {{text}}\nAnswer:", teacher: dates}
    - {name: tickets, data: quickstart/tickets.csv, prompt: "Text: {{text}}\nAnswer:", teacher: tickets}
