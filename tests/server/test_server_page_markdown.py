"""The chat page's Markdown, against markdown-it-py."""

import random
import re

import pytest
from browsing import chromium, scripted, tab

markdown_it = pytest.importorskip("markdown_it")

SAMPLES = [
    "# One\n## Two ##\ntext\n###### Six\n####### seven\n#tag",
    "Title\n=====\nPart\n---\n\n***\n- - -\nend",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k** l* *m**n**o* ***p** q* **r *s***",
    "2 * 3 * 4, snake_case_name, a*b*c, **open, ~5 to ~9, **Note:** this, (**x**), \\*y\\* and C:\\dir",
    "`a*b*` `` `c` `` `open and **`d`** `<b>`",
    '[a *b*](https://example.com/x_(y) "title") [1] [c] (d) <https://example.com/e> [f](mailto:g@h.org)',
    "```js\nlet a = `b`;\n\n\tc\n```\n~~~\n```\n~~~\n````md\n```py\n```\n````\n```a``` b",
    "  ```\n  a\n b\n    c\n  ```\n\n    indented\n\n    code\ntext\n    more",
    "- a\n- b\n  - c\n    - d\n  - e\nlazy\n\n- f\n\n  g\n* other\n\n3. x\n4. y\n1) z",
    "Steps:\n1. **Run**:\n   ```sh\n   a\n\n   b\n   ```\n   c\n2. Next\n\n\t- tab\n\nIn\n1999. it was",
    "> a\nb\n>\n> - c\n> > d\n\n> e\n- f",
    "Text\n| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **z** | |\n1 | 2 | 3\n\na | b\n- | x",
    "<script>alert(1)</script>\n\n<a href='x'>b</a>",
]

# Tags, links and texts, without what either side adds for looks.
OUTLINE = """element => {
    const outline = node => {
        if (node instanceof Text) return node.data;
        if (node.matches(".code > div")) return "";
        const inner = [...node.childNodes].map(outline).join(""), tag = node.localName;
        if (tag === "div" || node.matches("li > p")) return `\n${inner}\n`;
        return `{${tag} ${node.getAttribute("href") ?? node.start ?? ""}|${inner}}`;
    };
    return outline(element);
}"""


@pytest.fixture(scope="module")
def page():
    with chromium() as browser, tab(browser) as page, scripted(page):
        yield page


@pytest.fixture(scope="module")
def blank(page):
    """A page with no policy against HTML."""
    return page.context.new_page()


def rendered(page, text):
    return page.evaluate_handle(
        """text => {
            const div = document.createElement("div");
            new MarkdownView(div).show(text);
            return div;
        }""",
        text,
    )


@pytest.mark.parametrize("text", SAMPLES, ids=range(len(SAMPLES)))
def test_it_agrees_with_commonmark(page, blank, text):
    html = (
        markdown_it.MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).render(text)
    )
    blank.set_content(f"<div>{html}</div>")
    ours, expected = (
        re.sub(r"\s*\n\s*", "\n", re.sub(r"\n*([{|}])\n*", r"\1", each.evaluate(OUTLINE))).strip()
        for each in (rendered(page, text), blank.locator("div"))
    )
    assert ours == expected


def test_only_web_and_mail_addresses_become_links_and_images_are_not_loaded(page):
    unsafe = (
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/models) [d](//example.com) <javascript:x>"
    )
    safe = "![cat](https://example.com/cat.png), (https://example.com/a_(b)). [https://example.com](https://example.com)"
    element = rendered(page, f"{unsafe}\n\n{safe}")
    assert element.evaluate("div => div.firstChild.innerText") == unsafe
    assert element.evaluate("div => [...div.querySelectorAll('p *')].map(a => [a.text, a.href, a.rel])") == [
        ["cat", "https://example.com/cat.png", "noopener noreferrer"],
        ["https://example.com/a_(b)", "https://example.com/a_(b)", "noopener noreferrer"],
        ["https://example.com", "https://example.com/", "noopener noreferrer"],
    ]


def test_latex_and_chinese_emphasis_survive(page):
    element = rendered(page, r"\(a_i + b_j\) **注意：**这里")
    assert element.evaluate("div => div.firstChild.innerHTML") == r"\(a_i + b_j\) <strong>注意：</strong>这里"


def test_a_text_in_pieces_looks_as_it_does_whole(page):
    rng = random.Random(0)
    marks = [
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "  ",
        "- ",
        "1. ",
        "2",
        "> ",
        "```",
        "#",
        "|a|",
        "|-|",
        "--",
        "**",
        "*",
        "`",
        "b",
    ]
    texts = SAMPLES + ["".join(rng.choices(marks, k=40)) for _ in range(150)]
    differing = page.evaluate(
        """texts => texts.filter(text => {
            const [whole, pieces] = [0, 1].map(() => document.createElement("div"));
            const view = new MarkdownView(pieces);
            new MarkdownView(whole).show(text);
            for (let end = 1; end <= text.length; end++) view.show(text.slice(0, end));
            return !whole.isEqualNode(pieces);
        })""",
        texts,
    )
    assert differing == []


@pytest.mark.parametrize("unit", ["> ", "- ", "*a ", "[", "](", "`a``", "|", " ", "http://", "#", "a\n"])
def test_a_model_that_repeats_itself_overflows_nothing(page, unit):
    text = unit * 10_000 + "end" + " a*" * 10_000
    assert rendered(page, text).evaluate("div => div.textContent.includes('end')")
