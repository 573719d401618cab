// An answer's citations: a list that opens the cited lines, and buttons for it in the text.
import { h, icon } from "./dom.js";
import { visible } from "./format.js";

const PLACE = /((?:[\p{L}\p{N}_.@+~/-]){1,300}):L?(\d+)(?:[-\u2013]L?(\d+))?/gu;

function excerpt({ line, text, before = [], after = [] }) {
  const cited = text.split("\n");
  const row = (tag, first) => (content, index) => h(`${tag}.line`, { "data-number": first + index }, visible(content));
  // A long range is cut, and the lines after it would get the wrong numbers.
  const isCut = cited.length > 1 && cited.at(-1) === "...";
  return h(
    "pre.excerpt",
    before.map(row("span", line - before.length)),
    cited.map(row("mark", line)),
    !isCut && after.map(row("span", line + cited.length)),
  );
}

/** Its tone, and what it is called. */
function state({ verified, changed, quote_found }) {
  if (changed) return ["warn", "Changed by the agent"];
  if (!verified) return ["bad", "Not verified"];
  if (quote_found === false) return ["bad", "Wrong quote"];
  return quote_found ? ["found", "Quote found"] : ["plain", "Line exists"];
}

function source(citation) {
  const { path, line, end_line, text, verified, changed, problem, quote } = citation;
  const [tone, verdict] = state(citation);
  const place = h("span.tag.tool", `${path}:${line}${end_line === line ? "" : `-${end_line}`}`);
  const hint = [h(`span.flag.${tone}`, verdict), verified && h("span.title.mono", text.trim().split("\n")[0])];
  const fault = tone === "bad" && h("p.note", quote ? `\u201c${visible(quote)}\u201d: ${problem}` : problem);
  const body = [fault, (verified || changed) && excerpt(citation)];
  return h("details.node.source", h("summary", icon("chevron"), place, hint), h("div.inside", body));
}

function reference(label, citation, target) {
  const onclick = () => {
    target.open = true;
    target.firstChild.focus({ preventScroll: true });
    target.scrollIntoView({ block: "nearest" });
  };
  // Not a <button>, which a line may break before, leaving its bracket behind.
  const onkeydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), onclick());
  const button = { role: "button", tabindex: 0, onclick, onkeydown };
  const [tone, verdict] = state(citation);
  const sign = { bad: "alert", found: "check" }[tone];
  if (!sign) return h("span.cite", { ...button, title: verdict }, label);
  const named = { title: verdict, "aria-label": `${label}, ${verdict.toLowerCase()}` };
  return h(`span.cite.${tone}`, { ...button, ...named }, label, icon(sign));
}

/** The list, and a function that links the mentions in an element to it. */
export function sources(all) {
  const citations = all.filter((citation) => citation?.path); // A list that was too long ends in a note.
  const rows = citations.map(source);
  const link = (prose) => {
    const walker = document.createTreeWalker(prose, NodeFilter.SHOW_TEXT);
    const texts = [];
    while (walker.nextNode())
      if (!walker.currentNode.parentElement.closest("pre, a[href]")) texts.push(walker.currentNode);
    for (const text of texts) {
      for (const { 0: label, 1: name, 2: first, 3: last, index } of [...text.data.matchAll(PLACE)].reverse()) {
        const here = (each) => each.line === +first && each.end_line === +(last ?? first);
        const exact = citations.findIndex((each) => here(each) && [each.path, each.host_path].includes(name));
        const ending = name.replace(/^\.\//, "");
        const found = exact >= 0 ? exact : citations.findIndex((each) => here(each) && each.path.endsWith(ending));
        if (found < 0) continue;
        const mention = text.splitText(index);
        mention.splitText(label.length);
        mention.replaceWith(reference(label, citations[found], rows[found]));
      }
    }
  };
  return [
    rows.length > 0 && h("div.sources", { role: "group", "aria-label": "Sources" }, h("div.label", "Sources"), rows),
    link,
  ];
}
