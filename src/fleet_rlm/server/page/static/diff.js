// One file's diff, with the numbers of its old and new lines.
import { h } from "./run/dom.js";
import { count, visible } from "./run/format.js";

const ROWS = { "+": "ins", "-": "del", " ": "span" };

export function diffView({ lines, more_lines, is_binary }) {
  if (is_binary) return h("p.note", "This is a binary file, so it has no lines to show.");
  if (!lines.length) return h("p.note", "No lines differ.");
  let [before, after] = [0, 0];
  const row = (line) => {
    const start = line.match(/^@@ -(\d+)\S* \+(\d+)/);
    if (start) [before, after] = [+start[1], +start[2]];
    const tag = ROWS[line[0]];
    if (!tag) return h("span.line.hunk", visible(line));
    const number = tag === "del" ? before : after;
    before += tag !== "ins";
    after += tag !== "del";
    return h(`${tag}.line`, { "data-number": number }, visible(line));
  };
  const rest = more_lines > 0 && h("p.note", `And ${count(more_lines, "more line")}. The patch has them all.`);
  return [h("pre.excerpt.diff", lines.map(row)), rest];
}
