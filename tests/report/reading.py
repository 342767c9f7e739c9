"""What a reader does in the page."""

import csv
import io
import re


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def look(page):
    """Take the moment that the page asks for before it lets a newly opened case be decided."""
    page.wait_for_timeout(320)


def as_reader(page, name):
    page.once("dialog", lambda dialog: dialog.accept(name))
    page.click("#reader")
    return page


def exported(page, path):
    """Save the file that the button offers, and return its rows by case. Of several readers, the last counts."""
    page.evaluate("""() => {
      window.offered = null;
      URL.createObjectURL = (blob) => ((window.offered = blob), "");
      HTMLAnchorElement.prototype.click = function () { window.offeredAs = this.download; };
    }""")
    page.click("#export")
    if not page.evaluate("Boolean(offered)"):
        return {}
    assert re.fullmatch(r"decisions_[\w-]+_\d{4}-\d\d-\d\d_\d{6}\.csv", page.evaluate("offeredAs"))
    path.write_bytes(bytes(page.evaluate("async () => [...new Uint8Array(await offered.arrayBuffer())]")))
    return {row["case"]: row for row in rows_of(path)}


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))
