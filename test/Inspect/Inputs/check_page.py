"""Checks that a page is self-contained and that its figures add up, and prints the step's buffers."""

import json
import sys
from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    data = None
    in_data = False

    def handle_starttag(self, tag, attrs):
        assert tag != "img", "a name became an element"
        assert not {"src", "href"} & dict(attrs).keys()
        self.in_data = ("id", "data") in attrs

    def handle_data(self, data):
        if self.in_data:
            self.data, self.in_data = json.loads(data), False


text = Path(sys.argv[1]).read_text()
assert "://" not in text
page = Page()
page.feed(text)
data = page.data["devices"][0]
assert sum(part["bytes"] for part in data["fixedParts"]) + data["arena"] == data["total"]
for program in data["programs"]:
    most = max(program["live"])
    assert program["live"].index(most) == program["peak"]
    assert sum(module["atPeak"] for module in program["modules"]) == most
    assert all(module["atPeak"] <= module["most"] <= most for module in program["modules"])
    sizes = [buffers["bytes"] * buffers["count"] for buffers in program["buffers"]]
    assert sum(sizes) == most
    assert sizes == sorted(sizes, reverse=True)

step = next(program for program in data["programs"] if program["name"] == "step")
# The packer counts each buffer rounded up to its alignment.
padding = 256 * sum(buffers["count"] for buffers in step["buffers"])
assert 0 <= data["peakLive"] - max(step["live"]) < padding
print("budget", data["budget"])
for buffers in step["buffers"]:
    print(f"{buffers['path']}: {buffers['count']} x {buffers['type']}")
