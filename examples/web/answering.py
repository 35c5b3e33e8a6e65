"""A task that looks up notes, and then streams the model's answer. A worker runs it: forebay serve --app answering"""

import re

from forebay import create_app, current_client, emit

app = create_app("answering")

NOTES = {
    "returns": "You can return a parcel within 30 days, free of charge.",
    "shipping": "Shipping takes two working days, and five to the islands.",
    "payment": "You can pay by card or by bank transfer.",
}


def retrieve(question: str) -> dict[str, str]:
    """Return the notes that share a longer word with the question. A real app would search an index here."""
    words = set(re.findall(r"\w{5,}", question.lower()))
    return {name: note for name, note in NOTES.items() if words & set(re.findall(r"\w+", note.lower()))}


@app.task
async def answer(question: str) -> str:
    notes = retrieve(question)
    emit({"sources": list(notes)})
    stream = current_client().stream(question, system="Answer from these notes.\n" + "\n".join(notes.values()))
    async for chunk in stream:
        emit(chunk)
    text: str = (await stream.reply()).text
    return text
