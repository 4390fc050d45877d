"""Generated tasks: rewriting dates in a house style, sending tickets to a team, and answering politely."""

import calendar
import random

import datasets

TEAMS = {
    "falcon": ["invoice", "receipt", "refund", "payment", "subscription", "discount code"],
    "otter": ["parcel", "delivery", "courier", "tracking number", "shipment", "pickup slot"],
    "badger": ["password", "login", "username", "security code", "profile", "account email"],
    "heron": ["screen", "battery", "charger", "keyboard", "speaker", "camera"],
    "lynx": ["flight", "hotel room", "rental car", "train seat", "ferry", "airport transfer"],
}
OPENINGS = ["", "Hello. ", "Hi there, ", "Urgent: ", "Good morning. ", "Sorry to ask, but ", "Second try: "]
COMPLAINTS = [
    "something is wrong with my {}",
    "can you look into the {}",
    "I have a question about a {}",
    "nobody has answered me about the {}",
    "who can help with my {}",
    "the {} is not what I expected",
]
CLOSINGS = [".", ". Thanks!", ". Please call me.", ", today if possible.", ". It has been a week."]
THINGS = ["apple", "bridge", "candle", "desert", "engine", "forest", "garden", "hammer", "island", "jacket"]
THINGS += ["kettle", "ladder", "mirror", "needle", "orange", "pillow", "quarry", "ribbon", "saddle", "tunnel"]
POLITELY = "I believe it is {}, thank you."
EVENTS = ["The lease ends", "We met", "It was signed", "The shop opened", "She retired", "The exam is"]


def date(rng):
    day, month, year = rng.randint(1, 28), rng.randint(1, 12), rng.randint(1960, 2040)
    name = rng.choice([calendar.month_name, calendar.month_abbr])[month]
    written = rng.choice([f"{name} {day}, {year}", f"{day} {name} {year}"])
    return {"text": f"{rng.choice(EVENTS)} on {written}.", "label": f"{year % 100:02}/{month:02}/{day:02}"}


def ticket(rng):
    team = rng.choice(list(TEAMS))
    complaint = rng.choice(COMPLAINTS).format(rng.choice(TEAMS[team]))
    return {"text": rng.choice(OPENINGS) + complaint + rng.choice(CLOSINGS), "label": team}


def polite(rng):
    first, second = rng.sample(THINGS, 2)
    place, word = rng.choice([("first", first), ("second", second)])
    text = f"{rng.choice(OPENINGS)}I saw the {first} and the {second}. Which came {place}{rng.choice(CLOSINGS)}"
    return {"text": text, "label": POLITELY.format(word)}


def polite_ticket(rng):
    """Needs both halves, and no specialist was trained on it."""
    document = ticket(rng)
    return document | {"label": POLITELY.format(document["label"])}


def load(kind, **_):
    """Distinct documents: `train` made the specialists, and `test` is what a search divides up."""
    rng, documents = random.Random(kind), {}
    while len(documents) < 2300:
        document = {"dates": date, "tickets": ticket, "polite": polite, "polite_tickets": polite_ticket}[kind](rng)
        documents[document["text"]] = document
    rows = list(documents.values())
    return {"test": datasets.Dataset.from_list(rows[:300]), "train": datasets.Dataset.from_list(rows[300:])}
