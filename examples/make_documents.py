"""Draw invoices and receipts with known values, to try `forebay extract` and `forebay evaluate` on.

python examples/make_documents.py scans          # writes scans/ and scans.truth.jsonl
"""

import argparse
import json
import random
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFilter, ImageFont

COMPANIES = ("Harbor Tools", "Maple Print", "Summit Foods", "River Books", "Orchard Market", "Granite Supply")
GOODS = ("Paper", "Coffee", "Cable", "Gloves", "Paint", "Tape", "Soap", "Rope")
FORMS = ("png", "pdf", "photo.jpg", "webp", "tiff", "photo.jpg", "pdf")
# The turn that a camera held sideways or upside down gives, and the tag by which a viewer undoes it.
TURNS = ((Image.Transpose.ROTATE_90, 6), (Image.Transpose.ROTATE_270, 8), (Image.Transpose.ROTATE_180, 3))

Values = dict[str, Any]


def invoice(chance: random.Random) -> tuple[Values, list[str]]:
    supplier, customer = chance.sample(COMPANIES, 2)
    day = date(2025, 1, 1) + timedelta(chance.randrange(365))
    due, number = day + timedelta(30), f"INV-{chance.randrange(1000, 10000)}"
    items: list[Values] = [item | {"quantity": chance.randint(1, 9)} for item in goods(chance)]
    net = sum(item["amount"] for item in items)
    tax = round(net / 10, 2)
    values = {"invoice_number": number, "supplier": supplier, "customer": customer, "invoice_date": str(day)}
    lines = ["INVOICE", f"From: {supplier}", f"To: {customer}", f"Invoice number: {number}"]
    lines += [f"Date: {day.day} {day:%B %Y}", f"Due: {due}"]
    lines += [f"{item['quantity']} x {item['description']}   {item['amount']:.2f}" for item in items]
    lines += [f"Tax: {tax:.2f}", f"Total: {net + tax:.2f} USD"]
    return values | {
        "due_date": str(due),
        "currency": "USD",
        "items": items,
        "tax": tax,
        "total": round(net + tax, 2),
    }, lines


def receipt(chance: random.Random) -> tuple[Values, list[str]]:
    merchant, method, items = chance.choice(COMPANIES), chance.choice(["card", "cash"]), goods(chance)
    day, total = date(2025, 1, 1) + timedelta(chance.randrange(365)), round(sum(item["amount"] for item in items), 2)
    lines = ["RECEIPT", merchant, f"Date: {day}", *(f"{item['description']}   {item['amount']:.2f}" for item in items)]
    lines += [f"Total: {total:.2f} EUR", f"Paid by {method}"]
    values = {"merchant": merchant, "date": str(day), "currency": "EUR", "items": items, "total": total}
    return values | {"payment_method": method}, lines


def goods(chance: random.Random) -> list[Values]:
    return [{"description": name, "amount": chance.randrange(150, 9000) / 100} for name in chance.sample(GOODS, 2)]


def draw(lines: list[str], scale: int) -> Image.Image:
    page = Image.new("RGB", (640 * scale, 720 * scale), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(38 * scale)
    for index, line in enumerate(lines):
        pen.text((40 * scale, (36 + 64 * index) * scale), line, fill="black", font=font)
    return page


def save(lines: list[str], path: Path, chance: random.Random) -> None:
    if path.name.endswith("photo.jpg"):
        turn, orientation = chance.choice(TURNS)
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = orientation
        askew = draw(lines, 4).rotate(chance.uniform(-3, 3), Image.Resampling.BILINEAR, fillcolor="gray")
        askew.filter(ImageFilter.BoxBlur(1)).transpose(turn).save(path, exif=tags)
    elif path.suffix == ".tiff":
        first, second = (draw(part, 2).convert("1") for part in (lines[:-2], lines[-2:]))
        first.save(path, save_all=True, append_images=[second], compression="group4")
    else:
        draw(lines, 2).save(path, resolution=150)


def make(folder: Path, count: int) -> Path:
    """The same every time. Returns the file of known values."""
    chance = random.Random(1)
    truth = []
    for number in range(count):
        kind = (invoice, receipt)[number % 2]
        values, lines = kind(chance)
        path = folder / f"box-{number // 12 + 1}" / f"{number:04}.{FORMS[number % len(FORMS)]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        save(lines, path, chance)
        truth.append({"file": str(path.relative_to(folder)), "type": kind.__name__, "data": values})
    known = folder.absolute().with_name(f"{folder.absolute().name}.truth.jsonl")
    known.write_text("".join(json.dumps(each) + "\n" for each in truth))
    return known


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=24)
    options = parser.parse_args()
    print(f"The known values are in {make(options.folder, options.count)}")
