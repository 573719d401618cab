// Code, output and named values.
import { h } from "./dom.js";
import { outline, visible } from "./format.js";
import { spaced } from "./words.js";

const KEYWORDS =
  "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|" +
  "lambda|not|or|pass|raise|return|try|while|with|yield|None|True|False";
const STRING = String.raw`"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'`;
const PYTHON = new RegExp(String.raw`(#.*)|(${STRING})|\b(${KEYWORDS})\b|\b(\d[\d_.]*)`, "g");
const TOKENS = ["comment", "string", "keyword", "number"];

function highlighted(code) {
  return code.split(PYTHON).map((text, index) => {
    const token = TOKENS[(index % (TOKENS.length + 1)) - 1];
    return token && text ? h(`span.${token}`, text) : text;
  });
}

export function block(label, text, kind = "plain") {
  const shown = visible(text.trimEnd());
  return h(
    `div.block.${kind}`,
    h("div.label", visible(label)),
    h("pre", kind === "python" ? highlighted(shown) : shown),
  );
}

/** A block for each field. A cell's positional arguments are named "0", "1" and so on. */
export function fields(values, asText = outline) {
  const label = (name) => (/^\d+$/.test(name) ? `argument ${+name + 1}` : spaced(name));
  return Object.entries(values ?? {}).map(([name, value]) =>
    block(label(name), asText(value), name === "code" ? "python" : "plain"),
  );
}
