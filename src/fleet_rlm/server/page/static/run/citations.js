// An answer's citations: a list that opens the cited lines, and buttons for it in the text.
import { h, icon } from "./dom.js";
import { visible } from "./format.js";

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

const place = ({ path, line, end_line }) => `${path}:${line}${end_line === line ? "" : `-${end_line}`}`;

function source(citation) {
  const { text, verified, changed, problem, quote } = citation;
  const [tone, verdict] = state(citation);
  const name = h("span.tag.tool", place(citation));
  const hint = [h(`span.flag.${tone}`, verdict), verified && h("span.title.mono", text.trim().split("\n")[0])];
  const fault = tone === "bad" && h("p.note", quote ? `\u201c${visible(quote)}\u201d: ${problem}` : problem);
  const body = [fault, (verified || changed) && excerpt(citation)];
  return h("details.node.source", h("summary", icon("chevron"), name, hint), h("div.inside", body));
}

function reference(label, citation, target) {
  const onclick = () => {
    target.open = true;
    target.firstChild.focus({ preventScroll: true });
    target.scrollIntoView({ block: "nearest" });
  };
  // Not a <button>, which a line may break before, leaving its bracket behind.
  const onkeydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), onclick());
  const [tone, verdict] = state(citation);
  const button = { role: "button", tabindex: 0, onclick, onkeydown, title: `${place(citation)}: ${verdict}` };
  const sign = { bad: "alert", found: "check", warn: "pencil" }[tone];
  if (!sign) return h("span.cite", button, label);
  const named = { "aria-label": `${label}, ${verdict.toLowerCase()}` };
  return h(`span.cite.${tone}`, { ...button, ...named }, label, icon(sign));
}

/** The list, and what makes buttons of the mentions that the server has marked in an element. */
export function sources(citations) {
  const rows = citations.map(source);
  const link = (prose) => {
    for (const mention of prose.querySelectorAll("[data-citation]")) {
      const index = mention.dataset.citation;
      mention.replaceWith(reference(mention.textContent, citations[index], rows[index]));
    }
  };
  return [
    rows.length > 0 && h("div.sources", { role: "group", "aria-label": "Sources" }, h("div.label", "Sources"), rows),
    link,
  ];
}
